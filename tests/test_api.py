"""trainers.train, from a script that has no file, as a notebook's cells have none."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
import traceback

import datasets
import hydra
import numpy as np
import pytest

import trainers
from tests.support import functions, runs, warm
from trainers.callbacks import Callbacks, restore_attributes
from trainers.config import python_objects
from trainers.data.sources.in_memory import store_rows

NOTEBOOK = """
import contextlib, functools, io, json, sys
import datasets, trainers
sys.path.insert(0, "mine")
from beside import length

TOKEN = "-".join(["private", "token", "1234"])
SCALE = 1.0

@functools.cache
def client(depth=1):
    return client(0) if depth else [TOKEN]

def digits(completions, **_):
    assert client() is client()
    return [SCALE * sum(c.isdigit() for c in text) / max(len(text), 1) for text in completions]

class Losses(list):
    def scale(self):
        return SCALE

class History:
    def __init__(self, last):
        self.last, self.losses = last, Losses()

    def on_step(self, run, metrics):
        self.losses.append(metrics["loss"])
        self.file = open("steps.txt", "a")
        print(run.step, file=self.file, flush=True)
        if run.step == self.last:
            run.stop()

words, rows, held_out = json.loads(sys.argv[1])
argv, history = list(sys.argv), History(last=3)
with contextlib.redirect_stdout(io.StringIO()) as cell:
    result = trainers.train(
        *words,
        data=datasets.Dataset.from_list(rows),
        eval_data=held_out,
        reward=[digits, length],
        advantage=lambda rewards: rewards - rewards.quantile(0.5),
        callbacks=[history],
        output_dir="my run",
    )
assert sys.argv == argv and "learning rate" in cell.getvalue()
SCALE = 2.0
assert history.losses.scale() == Losses().scale() == 2.0
print(json.dumps([str(result.output_dir), str(result.final), result.metrics, history.losses]))
"""
BESIDE = """
def length(completions, **_):
    return [len(text) / 100 for text in completions]
"""
LOCK = threading.Lock()
DRY_RUN = ["hw=cpu", "dry_run=true"]


def score(completions, **_):
    return [0.0] * len(completions)


@pytest.mark.launch
def test_two_ranks_from_a_notebook_train_what_one_process_trains_from_files(common, rows_file, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "beside.py").write_text(BESIDE)
    (tmp_path / "beside.py").write_text("# The workers start here, and must import what the script has.")
    words = [word for word in common if not word.startswith("data")]
    words += ["algo=cispo", "rollout.samples=4", "rollout.max_new_tokens=12", "rollout.dump=true"]
    words += ["train.mini_batch_size=2", "algo.entropy_coef=0.01", "checkpoint.best=eval/reward", "eval.every=2"]
    inputs = [[*words, "hw=cpu2", "train.steps=9"], runs.lines(rows_file), runs.lines(runs.HELD_OUT_FILE)]
    argv = [sys.executable, "-c", NOTEBOOK, json.dumps(inputs)]
    result = subprocess.run(
        argv, cwd=tmp_path, env=os.environ | warm.environment(runs.ROOT), capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0 and not result.stderr, result.stderr

    run = tmp_path / "my run"
    output_dir, final, metrics, losses = json.loads(result.stdout)
    assert [output_dir, final, metrics] == [str(run), str(run / "final"), runs.metrics(run)]
    assert losses == [row["loss"] for row in metrics[1:]] and (tmp_path / "steps.txt").read_text() == "1\n2\n3\n"
    assert metrics[-1]["world_size"] == 2 and "reward/parts/digits" in metrics[-1]
    assert not [path for path in run.rglob("*") if path.is_file() and b"private-token" in path.read_bytes()]

    parts = [runs.reward("digits").replace("reward.", "reward.parts.digits.")]
    parts += [
        f"reward.parts.length.function={tmp_path}/mine/beside.py:length",
        functions.own("algo.advantage", "median"),
    ]
    files = ["data=file", f"data.train={rows_file}", runs.HELD_OUT, "reward=mix", *parts]
    plain = runs.here(tmp_path / "plain", *words, *files)
    runs.assert_same(run, plain)
    notes = [json.loads((folder / "best" / "training.json").read_text()) for folder in (run, plain)]
    assert notes[0]["step"] == notes[1]["step"]


@pytest.mark.parametrize(
    ("words", "arguments", "message"),
    [
        (["optim.lrr=1"], {}, "optim.lr"),
        (["-m", "seed=1,2"], {}, "does not take -m"),
        ([["algo=grpo"]], {}, "one is of type list"),
        (["data=gsm8k"], {"data": [{"prompt": "a"}]}, "both set data"),
        (["reward=math"], {"reward": score}, "both set reward"),
        (["algo=sft"], {"reward": score}, "no effect under algo=sft"),
        (["launcher=slurm"], {"reward": score}, "Run the script inside an allocation"),
        (["--config-dir", "absent"], {}, "is not a folder"),
        ([], {"reward": "my.py:score"}, "reward.function=FILE.py:NAME"),
        ([], {"reward": []}, "empty list"),
        ([], {"reward": lambda completions, lock=LOCK: 0}, "`lambda` cannot be sent to the workers"),
        ([], {"callbacks": [functions.WithoutMetrics()]}, "other parameters"),
        ([], {"data": []}, "`data` has no rows"),
        ([], {"data": "rows.jsonl"}, '"data=file" and "data.train=..."'),
        ([], {"data": datasets.DatasetDict()}, "give one split"),
        ([], {"data": iter([{"prompt": "a"}])}, "Collect its rows"),
        ([], {"data": [{"prompt": "a"}, "b"]}, r"data\[1\] must be a dict"),
        ([], {"eval_data": [{"prompt": {1}}]}, r"eval_data\[0\] cannot be written as JSON .* type set"),
    ],
)
def test_a_mistake_raises_one_error_and_leaves_nothing(words, arguments, message, tmp_path):
    with pytest.raises(trainers.ConfigError, match=message):
        trainers.train(*words, *DRY_RUN, **arguments, output_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_under_torchrun_all_processes_need_one_folder():
    with pytest.raises(trainers.ConfigError, match="Give output_dir"):
        trainers.train(*DRY_RUN, "launcher=external")


def test_a_traceback_has_no_secret_of_an_override(monkeypatch):
    secret = "-".join(["private", "token", "1234"])

    def fail(job):
        raise trainers.RunError("It has failed.") from ValueError(job.config.hw.env["HF_TOKEN"])

    monkeypatch.setattr("trainers.launch.run_job", fail)
    with pytest.raises(trainers.RunError, match="It has failed") as caught:
        trainers.train(*DRY_RUN, f"hw.env.HF_TOKEN={secret}")
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_evaluate_takes_held_out_rows_alone(tmp_path):
    trainers.train(*DRY_RUN, "evaluate", eval_data=[{"prompt": "a"}], reward=score, output_dir=tmp_path)


def test_only_a_callbacks_changed_attributes_come_back(monkeypatch, tmp_path, capsys):
    class Fragile:
        def __reduce__(self):
            return int, ("This fails to load.",)

    @dataclasses.dataclass(frozen=True)
    class History:
        steps: list
        settings: dict
        others: list

        def on_step(self, run, metrics):
            self.steps.append(metrics["step"])
            self.others.append(Fragile())

    settings = {"patience": 3}
    history = History([], settings, [])
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # People add a Path, though Python ignores it.
    objects = python_objects.pack({"<python>:History": history})
    with python_objects.offered(objects) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        callbacks = Callbacks(runs.job().config, ["<python>:History"])
        callbacks.notify("on_step", {"step": 1})
        callbacks.close()
    restore_attributes([history], objects.reply)
    assert history.steps == [1] and history.settings is settings and history.others == []
    assert "History.others could not come back" in capsys.readouterr().err


def test_a_function_keeps_the_name_of_its_file():
    (pickled,) = json.loads(python_objects.pack({"<python>:lambda": lambda: 0}).payload)["pickles"].values()
    assert python_objects.decode(pickled).__code__.co_filename == __file__


def test_it_runs_within_a_hydra_application_and_reads_a_config_dir(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\noutput_dir: ${hydra:runtime.cwd}/there")
    (tmp_path / "theirs.yaml").write_text("size: 3")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        result = trainers.train(*DRY_RUN, "--config-dir", str(tmp_path), "experiment=mine", reward=[score, score])
        assert hydra.compose("theirs").size == 3
    assert result.output_dir.name == "there" and result.metrics == []
    assert "trainers.worker" in capsys.readouterr().out


def test_a_function_of_a_script_cannot_be_run_by_the_command(small, tmp_path):
    with pytest.raises(trainers.ConfigError, match="no file keeps it"):
        runs.here(tmp_path, *small, "algo.advantage='<python-1a2b>:median'")


def test_the_same_rows_get_the_same_private_file():
    rows = [{"prompt": "é\u2028", "n": 1, "list": [0.5]}, {"prompt": "b", "n": 2, "list": []}]
    path = store_rows("data", rows)
    assert runs.lines(path) == rows and not path.stat().st_mode & 0o077
    arrays = [row | {"n": np.int64(row["n"]), "list": np.array(row["list"])} for row in rows]
    reordered = datasets.Dataset.from_list(rows[::-1]).select([1, 0])
    assert store_rows("data", arrays) == store_rows("eval_data", reordered) == path != store_rows("data", rows[:1])
