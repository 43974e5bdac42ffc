"""checkpoint.best."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import runs
from trainers.algorithms.supervised import Supervised
from trainers.commands import evaluate
from trainers.config.errors import ConfigError


@pytest.fixture
def words(sft):
    return [*sft, runs.HELD_OUT, "eval.every=1", "checkpoint.best=eval/loss"]


def script_losses(monkeypatch, losses):
    monkeypatch.setattr(Supervised, "evaluate", lambda self, engine: {"eval/loss": losses[self.context.steps[0]]})


def best_step(run):
    return json.loads((run / "best" / "training.json").read_text())["step"]


def best_weights(run):
    (path,) = (run / "best").glob("*.safetensors")
    return load_file(path)


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2", "model.lora.merge=true"]], ids=["whole", "LoRA"])
def test_it_is_the_model_of_the_best_step_and_changes_nothing(more, words, tmp_path, monkeypatch):
    script_losses(monkeypatch, [5.0, 4.0, 2.0, 2.0, float("nan")])
    run = runs.here(tmp_path / "run", *words, *more, "train.steps=4")
    without = [*words[:-1], *more]
    two_steps = runs.here(tmp_path / "two", *without, "train.steps=2")
    assert best_step(run) == 2 and not (run / "earlier").exists()
    torch.testing.assert_close(best_weights(run), runs.weights(two_steps), atol=0, rtol=0)
    four_steps = runs.here(two_steps, *without, "train.steps=4")
    torch.testing.assert_close(runs.weights(run), runs.weights(four_steps), atol=0, rtol=0)


def test_evaluating_it_gives_the_best_value(words, sft, tmp_path):
    run = runs.here(tmp_path / "run", *words, "checkpoint.best_goal=maximize")
    losses = [row["eval/loss"] for row in runs.metrics(run)]
    assert best_step(run) == losses.index(max(losses)) != 3
    scored = runs.call(evaluate, tmp_path / "scored", *sft, runs.HELD_OUT, f"model.path={run}/best")
    assert runs.metrics(scored)[0]["eval/loss"] == pytest.approx(max(losses))


def test_a_resume_keeps_the_value_to_beat_and_a_users_files(words, tmp_path, monkeypatch):
    script_losses(monkeypatch, [5.0, 4.0, 6.0, 4.5, 3.0])
    run = runs.here(tmp_path, *words, "train.steps=2")
    (run / "best" / "notes.txt").write_text("mine")
    assert best_step(runs.here(run, *words, "train.steps=3")) == 1
    assert best_step(runs.here(run, *words, "train.steps=4")) == 4
    assert [path.name for path in (run / "earlier" / "best").rglob("*.*")] == ["notes.txt"]


def test_values_on_other_rows_are_not_compared(words, tmp_path, monkeypatch):
    script_losses(monkeypatch, [5.0, 1.0, 7.0, 8.0])
    run = runs.here(tmp_path / "run", *words, "train.steps=1")
    moved = shutil.copy(runs.HELD_OUT_FILE, tmp_path / "moved.jsonl")
    assert best_step(runs.here(run, *words, "train.steps=2", f"data.eval={moved}")) == 1
    assert best_step(runs.here(run, *words, "train.steps=3", "eval.max_rows=2")) == 3
    assert best_step(run / "earlier" / "best") == 1


def test_the_new_model_is_in_place_before_the_old_one_is_deleted(words, tmp_path, monkeypatch):
    script_losses(monkeypatch, [5.0, 4.0])
    rmtree = shutil.rmtree

    def die_while_deleting(path, **options):
        if str(path).endswith(".best.old") and path.exists():
            raise KeyboardInterrupt
        rmtree(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", die_while_deleting)
        runs.here(tmp_path, *words, "train.steps=1")
    assert best_step(tmp_path) == 1


def test_a_metric_that_is_missing_once_does_not_end_a_resume(words, tmp_path, monkeypatch, caplog):
    run = runs.here(tmp_path, *words, "train.steps=1")
    monkeypatch.setattr(Supervised, "evaluate", lambda self, engine: {"eval/other": 1.0})
    runs.here(run, *words, "train.steps=2")
    assert "step 2 has no eval/loss" in caplog.text


def test_an_unknown_metric_is_refused_before_the_first_step(words, tmp_path):
    with pytest.raises(ConfigError, match="not among the evaluation's metrics: eval/loss"):
        runs.here(tmp_path, *words, "checkpoint.best=eval/accuracy")
    assert not (tmp_path / "checkpoints").exists()


def test_a_finished_run_cannot_be_asked_for_it(words, tmp_path):
    runs.here(tmp_path, *words[:-1], "train.steps=1")
    with pytest.raises(ConfigError, match=r"would have no effect: checkpoint\.best"):
        runs.here(tmp_path, *words, "train.steps=1")
