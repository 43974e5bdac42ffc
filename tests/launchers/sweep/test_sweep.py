"""Sweeps, through Hydra's launcher plugin."""

import contextlib
import os
import sqlite3
import threading
from types import SimpleNamespace

import pytest
import yaml

from launchers import local
from launchers.control.supervisor import Supervisor
from launchers.dispatch import open_launcher
from launchers.sweep.comparison import Objective
from launchers.sweep.ranking import Result, table
from tests.support import runs

# Trains nothing, and so lets a search of many trials take seconds.
PARABOLA = """
from launchers.base import Launcher
from trainers.config.errors import RunError

class Parabola(Launcher):
    def preview(self): return {}
    def run(self):
        if self.job.number == 1:
            raise RunError("on purpose")
        return {"status": "finished", "metrics": {"eval/reward": -((self.job.config.algo.clip_high - 0.3) ** 2)}}
"""


@pytest.mark.launch
def test_jobs_run_side_by_side_and_a_failure_stops_no_other(small, witness):
    words = [*(word for word in small if not word.startswith("optim.lr")), *witness.words, "optim.lr=0,3e-2"]
    words += ["hw=cpu", "data.max_length=99,1", "train.steps=8", "algo=grpo", f"launcher.port={runs.free_port()}"]
    result = runs.command("-m", *words, "logger=[wandb]", cwd=witness.cwd, env=witness.env)
    assert result.returncode == 2 and result.stderr.endswith("error: 2 of 4 jobs failed: 1, 3. See above.\n")
    scores = {job: runs.metrics(witness.folder / str(job))[-1]["sampling/score"] for job in (0, 2)}
    assert scores[2] > scores[0]
    ranking = result.stdout.partition("Their curves are in")[0].splitlines()
    *_, header, best, second, failed, _ = (line.split() for line in ranking)
    assert header == ["rank", "job", "status", "steps", "sampling/score", "settings"]
    assert best == ["1", "2", "finished", "8", f"{scores[2]:.4g}", "optim.lr=0.03", "data.max_length=99"]
    assert (witness.folder / "report.html").read_text().count("optim.lr=0.03") == 2
    assert (witness.folder / "ranking.csv").read_text().splitlines()[1].startswith("1,2,finished,8,")
    assert second[:2] == ["2", "0"] and failed[:3] == ["-", "1", "failed"]
    assert result.stdout.index("[1] Job 1") < result.stdout.index("[0] step 1/8")
    assert all(len(one["cores"]) < len(os.sched_getaffinity(0)) for one in witness.seen())
    assert {yaml.safe_load(path.read_text())["wandb"]["group"] for path in witness.folder.glob("*/config.yaml")} == {
        witness.folder.name
    }
    written = [path.read_bytes() for path in witness.cwd.rglob("*") if path.is_file()]
    assert not any(b"0123secret" in content or b"4567secret" in content for content in written)


def test_the_table_shows_where_jobs_began_and_ties_share_a_rank():
    summaries = [{"status": "finished", "steps": 2, "metrics": {"m": m}, "start": {"m": 0.5}} for m in (0.25, 1, 1)]
    rows = table([Result(number, {"s": "1"}, Objective("m", "maximize"), one) for number, one in enumerate(summaries)])
    assert [" ".join(row) for row in rows] == [
        *("rank job status steps m before settings", "1 1 finished 2 1 0.5 s=1"),
        *("1 2 finished 2 1 0.5 s=1", "3 0 finished 2 0.25 0.5 s=1"),
    ]


def test_jobs_get_disjoint_devices_and_ports_and_wait_for_them(monkeypatch):
    monkeypatch.setattr(Supervisor, "inspect_nodes", lambda _: [SimpleNamespace(vendor="cuda", devices=8)])
    launchers = [open_launcher(runs.job("hw=cuda1", f"hw.devices={n}", "launcher.port=9000")) for n in (4, 2, 2, 3)]
    take, held = local.Local.sweep_scheduler(launchers), [contextlib.ExitStack() for _ in launchers]
    for pair in zip(launchers[:3], held, strict=False):
        take(*pair)
    assert [one.job.slots for one in launchers[:3]] == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert [one.job.config.launcher.port for one in launchers[:3]] == [9000, 9004, 9006]
    last = threading.Thread(target=take, args=[launchers[3], held[3]], daemon=True)
    last.start()
    held[2].close()
    last.join(0.2)
    assert last.is_alive()
    held[1].close()
    last.join(10)
    assert launchers[3].job.slots == [4, 5, 6]


@pytest.mark.launch
def test_optuna_maximizes_the_reward_past_a_failed_trial(tmp_path):
    (tmp_path / "mine.py").write_text(PARABOLA)
    words = ["-m", "hydra/sweeper=optuna", "launcher._target_=mine.py:Parabola", "algo.clip_high=interval(0,1)"]
    words += ["hydra.sweeper.n_trials=12", "hydra.sweeper.n_jobs=4", "hydra.sweeper.sampler.seed=0", "output_dir=all"]
    words += ["hydra.sweeper.storage=sqlite:///study.db"]
    assert runs.command(*words, "dry_run=true", cwd=tmp_path).returncode == 0 and not (tmp_path / "study.db").exists()
    result = runs.command(*words, cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.endswith("error: 1 of 12 jobs failed: 1. See above.\n")
    tried = [float(line.rpartition("=")[2]) for line in result.stdout.splitlines() if " finished " in line]
    best = yaml.safe_load((tmp_path / "all/optimization_results.yaml").read_text())["best_params"]["algo.clip_high"]
    assert len(tried) == 11 and best == tried[0] == min(tried, key=lambda value: abs(value - 0.3))
    with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as study:
        assert study.execute("SELECT COUNT(*) FROM trials").fetchone() == (12,)
    refused = runs.command(*words, "hydra.sweeper.direction=minimize", cwd=tmp_path)
    assert refused.returncode == 2 and "would not maximize eval/reward" in refused.stderr


@pytest.mark.launch
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed=range(1,1)"], "The sweep has no jobs."),
        (["seed=1,x", "optim.lr=-1"], "optim.lr=-1.0 is not valid"),  # The second job has not been composed.
        (["hydra/sweeper=optuna", "optim.lr=tag(log,interval(0,1))"], "larger than 0 for a log distribution"),
        (["hydra/sweeper=optuna", "hydra.sweeper.storage=-://me:secret@db"], "cannot start (ArgumentError)."),
    ],
    ids=["empty", "value", "range", "storage"],
)
def test_a_sweep_that_cannot_start_is_one_message(words, message, tmp_path):
    assert message in runs.mistake(runs.command("-m", *words, "output_dir=all", cwd=tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.launch
def test_a_sweep_takes_hydras_own_grammar(tmp_path):
    words = ["seed=1,2", "hw.env.A=a", "~hw.env.A", "hw.env.B=${hydra:runtime.cwd}/${hydra:job.num}"]
    result = runs.command("-m", *words, "hw=cpu", "dry_run=true", cwd=tmp_path)
    assert f"B={tmp_path}/1" in result.stdout and "A=a" not in result.stdout.split(), result.stderr


@pytest.mark.launch
def test_a_sweep_leaves_no_secret_after_a_typo_and_no_result_to_other_settings(tmp_path):
    (tmp_path / "mine.py").write_text(PARABOLA)
    words = ["-m", "launcher._target_=mine.py:Parabola", "hw.env.HF_TOKEN=abc", "output_dir=all"]
    assert "seed is not valid" in runs.mistake(runs.command(*words, "seed=1,x", cwd=tmp_path))
    assert not (tmp_path / "all").exists()
    runs.command(*words, "seed=1,2", cwd=tmp_path)
    (tmp_path / "all" / "0").mkdir()
    assert "was `seed=1`, and would now be `seed=2`" in runs.mistake(runs.command(*words, "seed=2,1", cwd=tmp_path))
