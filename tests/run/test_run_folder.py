"""A folder only gains, and a resume goes on with the run that the folder holds."""

import contextlib
import json
import os
import random
import shutil

import pytest

from launchers.dispatch import open_launcher
from tests.support import modules, runs
from trainers.commands import evaluate, preview, tokenize
from trainers.config.errors import ConfigError, RunError
from trainers.run.run_files import saved_steps

TEMPLATE = "data.chat_template='{% for m in messages %}{{ m.content }}<eos>{% endfor %}'"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def results_in(folder):
    """All that a user would miss, wherever in the folder it is: files by their content, and records by the line."""
    found = set()
    for path, content in files_in(folder).items():
        if path.suffix == ".jsonl":
            found.update(content.splitlines())
        elif content.startswith(b"mine") or path.name == "config.yaml" or "final" in path.relative_to(folder).parts:
            found.add(content)
    return found


@pytest.mark.parametrize("seed", range(3))
def test_no_command_loses_a_result_or_a_file_of_the_users(seed, small, model_folder, tmp_path):
    draw, run = random.Random(seed), tmp_path / "run"
    (tmp_path / "text.txt").write_text("abc\n")
    words = [*small, "algo=grpo", "model.lora.rank=2", runs.HELD_OUT, "eval.max_rows=2", "checkpoint.every=1"]

    def train():
        choices = [f"train.steps={max(saved_steps(run), default=1) + draw.choice([-1, 0, 1, 2])}"]
        choices += [f"model.lora.merge={draw.random() < 0.5}", f"optim.lr={draw.choice([1e-2, 1e-2, 2e-2, 1e30])}"]
        runs.here(run, *words, *choices, f"checkpoint.keep={draw.choice([1, 2])}")

    def score():
        runs.call(evaluate, run, *words, "eval.checkpoint=null", f"eval.temperature={draw.random()}")

    def read():
        runs.call(preview, run, *words)
        runs.call(tokenize, run, f"data.train={tmp_path}/text.txt", f"model.tokenizer={model_folder}")

    def plant():
        for place in [run, *(path for path in run.rglob("*") if path.is_dir())]:
            (place / draw.choice(["notes.txt", "weight-9.safetensors.bak"])).write_text(f"mine {draw.random()}")

    def free_the_disk():
        shutil.rmtree(run / "checkpoints", ignore_errors=True)

    def damage():
        for step in saved_steps(run)[-1:]:
            (run / f"checkpoints/step-{step}/state.json").write_text("{")

    runs.here(run, *words, "train.steps=2", "model.lora.merge=true")
    for _ in range(8):
        draw.choice([plant, plant, free_the_disk, damage])()
        before = results_in(run)
        with contextlib.suppress(RunError):
            draw.choice([train, train, train, score, read])()
        assert not before - results_in(run)
    assert (run / "earlier").exists()


def test_a_new_run_moves_the_old_ones_results_aside(sft, tmp_path, caplog):
    runs.here(tmp_path, *sft)
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/id").write_text("old")
    weights, rows = files_in(tmp_path / "final"), runs.metrics(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="is a result of"):
        runs.here(tmp_path, *sft, f"model.path={tmp_path}/final")
    runs.here(tmp_path, *sft, "seed=1", "train.steps=1")
    earlier = tmp_path / "earlier/run"
    assert str(earlier) in caplog.text and runs.metrics(earlier) == rows and len(runs.metrics(tmp_path)) == 1
    assert sorted(files_in(earlier / "final").values()) == sorted(weights.values())
    assert not (tmp_path / "wandb/id").exists()


@pytest.mark.parametrize(
    "name", ["config.yaml", "final/notes.txt", "metrics.jsonl", "checkpoints/step-1/model.pt", "job.sbatch"]
)
def test_a_folder_that_is_no_runs_is_refused(name, sft, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("algo: mine")
    with pytest.raises(ConfigError, match=r"not a run's.*write over") as refusal:
        open_launcher(runs.job(*sft, "launcher=slurm", f"output_dir={tmp_path}"))
    assert name.split("/")[0] in str(refusal.value)
    assert files_in(tmp_path) == {tmp_path / name: b"algo: mine"}


def test_a_folder_may_hold_the_users_other_files_and_a_link_to_a_larger_disk(sft, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    runs.here(tmp_path / "run", *sft)
    assert (tmp_path / "disk/step-3").exists() and not (tmp_path / "run/earlier").exists()


def test_a_resume_names_the_keys_that_it_leaves_out(small, tmp_path):
    lora, reward = ["model.lora.rank=2", "algo=grpo"], ["reward=python", runs.reward("digits")]
    plain = [word for word in small if word not in reward]
    runs.here(tmp_path, *plain, *lora, *reward, "model.lora.merge=true", "train.micro_tokens=99", "seed=0")
    first = files_in(tmp_path / "final")
    with pytest.raises(ConfigError, match=r"reward=python, reward.function=\S+digits, model.lora.merge=True, which"):
        open_launcher(runs.job(*plain, *lora, "train.steps=5", f"output_dir={tmp_path}"))
    shutil.rmtree(tmp_path / "logs")
    with pytest.raises(ConfigError, match=r"model.lora.merge=True, reward.name=python"):
        open_launcher(runs.job(*plain, *lora, "train.steps=5", f"output_dir={tmp_path}"))
    runs.here(tmp_path, *plain, *lora, "train.steps=5", "reward=math", "model.lora.merge=false")
    assert runs.config(tmp_path)["reward"]["name"] == "math" and not (tmp_path / "final/merged").exists()
    assert sorted(files_in(tmp_path / "earlier/step-3/final").values()) == sorted(first.values())


def test_a_resume_says_which_hidden_values_it_needs(sft, tmp_path, caplog):
    (tmp_path / "my.py").write_text("from trainers.algorithms.supervised import Supervised as Mine")
    words = [*sft, f"algo._target_={tmp_path}/my.py:Mine"]
    runs.here(tmp_path / "run", *words, "algo.options.api_key=abc", "hw.env.MY_TOKEN=abc")
    with pytest.raises(ConfigError, match=r"type the whole value of algo\.options\.api_key"):
        runs.here(tmp_path / "run", *words, "train.steps=4")
    runs.here(tmp_path / "run", *words, "train.steps=4", "algo.options.api_key=abc")
    assert "hidden value for hw.env.MY_TOKEN" in caplog.text


def test_with_no_step_to_take_the_export_is_left_alone(sft, tmp_path):
    words = [*sft, "model.lora.rank=2"]
    runs.here(tmp_path, *words)
    (tmp_path / "final/notes.txt").write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "final").iterdir()}
    for change in (TEMPLATE, "optim.lr=0.5", runs.HELD_OUT):
        with pytest.raises(ConfigError, match=f"would have no effect: {change.partition('=')[0]}"):
            runs.here(tmp_path, *words, change)
    runs.here(tmp_path, *words, "train.micro_tokens=7")
    runs.here(tmp_path, *words, "model.lora.merge=true")
    runs.here(tmp_path, *words, "model.lora.merge=false")
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert (tmp_path / "final/merged/model.safetensors").exists() and not list(tmp_path.glob("earlier/*/final"))


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_tensors_have_the_mode_of_any_new_file(umask, sft, tmp_path):
    before = os.umask(umask)
    try:
        runs.here(tmp_path, *sft, "model.lora.rank=2", "model.lora.merge=true")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors")} == {0o666 & ~umask}


def test_any_change_to_a_record_is_found(sft, tmp_path, caplog):
    words = [*sft, "checkpoint.every=1"]
    whole = runs.here(tmp_path / "whole", *words)
    text = (whole / "checkpoints/step-3/state.json").read_text()
    for number, (old, new) in enumerate(
        [('"cursor": 9', '"cursor": 8'), ('"seed"', '"sedd"'), ("checksum", "chucksum")]
    ):
        broken = shutil.copytree(whole, tmp_path / str(number))
        assert old in text
        (broken / "checkpoints/step-3/state.json").write_text(text.replace(old, new))
        runs.assert_same(runs.here(broken, *words), whole, tolerance=0)
        assert f"{broken}/checkpoints/step-3 is damaged (state.json has changed)" in caplog.text


def test_a_record_with_no_checksum_is_checked_as_far_as_it_can_be(sft, tmp_path, caplog):
    path = runs.here(tmp_path, *sft, "checkpoint.every=1") / "checkpoints/step-3/state.json"
    record = json.loads(path.read_text())
    for later_field in ("checksum", "settings", "has_had_gradient", "measure_changes", "model"):
        del record[later_field]
    path.write_text(json.dumps(record).replace('"seed"', '"sedd"'))
    runs.here(tmp_path, *sft, "checkpoint.every=1")
    assert "unknown key `sedd`), so the run goes on from step-2" in caplog.text


def test_code_may_move_or_be_mended_and_other_code_is_another_run(tmp_path, caplog):
    caplog.set_level("INFO", "trainers")
    first, moved = (shutil.copy(modules.__file__, tmp_path / name) for name in ("first.py", "moved.py"))
    (tmp_path / "algo.py").write_text("from trainers.algorithms.custom import Custom as Mine")

    def train(file, *more):
        own = [f"model.module._target_={file}:Line", f"data.dataset._target_={file}:Points"]
        return runs.here(tmp_path / "run", *modules.SETTINGS, *own, *more)

    train(first)
    train(moved, "train.steps=5")
    moved.write_text(moved.read_text() + "# mended\n")
    assert len(runs.metrics(train(moved, "train.steps=6"))) == 6
    assert "the content of model.module._target_" in caplog.text
    with pytest.raises(ConfigError, match=r"different run: model\.module\._target_ was"):
        train(first, "train.steps=7")
    with pytest.raises(ConfigError, match=r"different run: algo\._target_ was"):
        train(moved, "train.steps=7", f"algo._target_={tmp_path}/algo.py:Mine")


@pytest.mark.parametrize(
    "formatting", ["data.chat_template=none", TEMPLATE, "data.system_prompt=abc", "data.max_length=18"]
)
def test_an_evaluation_formats_rows_as_the_run_did(formatting, sft, tmp_path):
    words = [*sft, runs.HELD_OUT]
    reported = runs.metrics(runs.here(tmp_path, *words, formatting))[-1]["eval/loss"]
    for model in (f"eval.checkpoint={tmp_path}/checkpoints/step-3", f"model.path={tmp_path}/final"):
        (row,) = runs.metrics(runs.call(evaluate, tmp_path, *words, model))
        assert row["eval/loss"] == pytest.approx(reported)
    (tmp_path / "final/training.json").unlink()  # as in the first release
    (row,) = runs.metrics(runs.call(evaluate, tmp_path, *words, model))
    assert row["eval/loss"] == pytest.approx(reported)
    assert runs.config(tmp_path / "evaluate/earlier/run")["eval"]["checkpoint"].endswith("step-3")


def test_a_damaged_checkpoint_is_not_evaluated(sft, tmp_path):
    path = runs.here(tmp_path, *sft) / "checkpoints/step-3/actor/weight-0.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ConfigError, match=r"is damaged \(actor/weight-0.safetensors has changed"):
        runs.call(evaluate, tmp_path, *sft, runs.HELD_OUT, f"eval.checkpoint={path.parent.parent}")
