"""A run's life after its first command, all from the command line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import inline, reopened, runs
from trainers.run.run_files import saved_steps

INTERRUPT = """
import os, pathlib, signal

class AtThree:
    def on_step(self, run, metrics):
        if run.step == 3 and not pathlib.Path("interrupted").exists():
            pathlib.Path("interrupted").touch()
            os.kill(os.getpid(), signal.SIGTERM)
"""


def succeeds(*words, cwd):
    result = runs.command(*words, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.launch
def test_train_resume_fork_evaluate_report_and_export(model_folder, rows_file, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(model_folder, project / "model")
    shutil.copy(rows_file, project / "rows.jsonl")
    shutil.copy(runs.ROOT / "tests/support/rewards.py", project / "my.py")
    (project / "stop.py").write_text(INTERRUPT)
    words = ["algo=grpo", "model.path=model", "data=file", "data.train=rows.jsonl", runs.HELD_OUT, "logger=[]"]
    words += ["reward=python", "reward.function=my.py:digits", "rollout.max_new_tokens=12", "rollout.dump=true"]
    words += ["train.steps=6", "train.batch_size=3", "train.precision=fp32", "optim.lr=1e-2", "optim.schedule=cosine"]
    words += ["checkpoint.every=2", "checkpoint.keep=9", "eval.every=2", "eval.samples=4", "hw=cpu"]
    run, fork = project / "outputs/run", tmp_path / "fork"

    stopped = runs.command(*words, "callbacks=[stop.py:AtThree]", "output_dir=outputs/run", cwd=project)
    assert stopped.returncode == 130 and f"python -m trainers resume {run}" in stopped.stderr
    assert saved_steps(run) == [2, 3]

    # From here on, every command is typed in another folder than the run's paths are relative to.
    assert "resuming after step 3" in succeeds("resume", "project/outputs/run", cwd=tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        unbroken = runs.here(tmp_path / "unbroken", *words)
    runs.assert_same(run, unbroken, tolerance=0)

    before = reopened.contents(run)
    shown = succeeds("resume", run, "step=2", "output_dir=fork", "optim.lr=1e-4", "hw=cpu2", cwd=tmp_path)
    assert "optim.lr 0.01 -> 0.0001" in shown and "2 x CPU" in shown
    assert reopened.contents(run) == before
    assert runs.metrics(fork)[:3] == runs.metrics(run)[:3] and runs.summary(fork)["steps"] == 6
    assert runs.rollouts(fork)[:2] == runs.rollouts(run)[:2]
    # Its first step draws from the same weights, and moves them a hundredth as far.
    forked_step, original_step = runs.metrics(fork)[3], runs.metrics(run)[3]
    assert forked_step["grad_norm"] == pytest.approx(original_step["grad_norm"], rel=1e-4)
    assert forked_step["lr"] == pytest.approx(original_step["lr"] / 100)

    scores = {}
    for folder in (run, fork):
        succeeds("evaluate", folder, "hw=cpu", cwd=tmp_path)
        (row,) = runs.metrics(folder / "evaluate")
        assert row["eval/reward"] == pytest.approx(runs.metrics(folder)[-1]["eval/reward"])
        scores[folder] = row["eval/reward"]
    assert scores[run] > scores[fork]

    assert "both.html" in succeeds("report", run, "fork", "to=both.html", cwd=tmp_path)
    page = (tmp_path / "both.html").read_text()
    assert "optim.lr" in page and "0.0001" in page and "fork" in page

    for name in ("rows.jsonl", "my.py", "stop.py"):  # An export needs none of these.
        (project / name).unlink()
    succeeds("export", run, "to=shipped", "dtype=bf16", cwd=tmp_path)
    shipped = AutoModelForCausalLM.from_pretrained(tmp_path / "shipped")
    wanted = AutoModelForCausalLM.from_pretrained(run / "final", dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in load_file(tmp_path / "shipped/model.safetensors").values()} == {torch.bfloat16}
    prompt = AutoTokenizer.from_pretrained(tmp_path / "shipped")("add 1+1?", return_tensors="pt")
    assert shipped.dtype == torch.bfloat16 and torch.equal(shipped(**prompt).logits, wanted(**prompt).logits)

    succeeds("export", run, "to=exact", cwd=tmp_path)
    assert reopened.contents(tmp_path / "exact") == reopened.contents(run / "final")
    assert json.loads((tmp_path / "exact/training.json").read_text())["step"] == 6
    assert {path.name for path in tmp_path.iterdir()} == {
        "both.html",
        "exact",
        "fork",
        "project",
        "shipped",
        "unbroken",
    }


def test_report_takes_only_folders_and_one_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "cannot read `hw`" in inline.command(monkeypatch, capsys, "report", "a", "hw=cpu")
    (tmp_path / "lr=1").mkdir()
    assert "lr=1 is not a run's folder" in inline.command(monkeypatch, capsys, "report", "lr=1")
    assert "needs the folder of a run" in inline.command(monkeypatch, capsys, "report")
