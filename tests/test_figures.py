"""A figure means what its name says: no skipped update, ruined model or change of data makes one look better."""

import math
import random
import re
from collections import Counter

import pytest
import torch

from tests.support import modules, runs, tiny
from trainers.algorithms import supervised
from trainers.algorithms.supervised import Supervised
from trainers.checkpoint.tensor_files import TensorReader
from trainers.config.errors import CannotLearn, ConfigError, Diverged
from trainers.run.run_files import saved_steps

CUSTOM = [*modules.SETTINGS, f"data.dataset._target_={runs.module('Points')}"]


def by_epochs(words):
    return [word for word in words if not word.startswith("train.steps")]


def spoil_steps(monkeypatch, steps):
    """Give those steps a batch whose loss is NaN."""
    batches = Supervised.batches

    def spoiled(self, engine, step):
        for update in batches(self, engine, step):
            for sample in update.samples if step in steps else ():
                sample.fill("weight", math.nan)
            yield update

    monkeypatch.setattr(Supervised, "batches", spoiled)


@pytest.mark.parametrize("seed", range(4))
def test_a_step_has_a_loss_only_if_it_made_an_update(seed, sft, tmp_path, monkeypatch):
    skipped = {*random.Random(seed).sample(range(1, 7), 2), *([6] if seed % 2 else [])}
    spoil_steps(monkeypatch, skipped)
    runs.here(tmp_path, *sft, "train.steps=6", runs.HELD_OUT)
    for row in runs.metrics(tmp_path)[1:]:
        assert ("loss" in row) == ("grad_norm" in row) == (row["step"] not in skipped)
        assert row.get("loss", 1) > 0 and row["skipped_updates"] == (row["step"] in skipped)
    # A bad batch does not make a diverged run, even as the last one.
    assert runs.summary(tmp_path)["status"] == "finished"
    saved = TensorReader(tmp_path / "checkpoints/step-6/actor")
    assert all(torch.equal(saved(name)["weight"], value) for name, value in runs.weights(tmp_path).items())


@pytest.mark.parametrize("more", ["train.steps=2", "train.steps=9", "algo=pretrain data.prompt_key=question"])
def test_a_run_that_ends_diverged_fails(more, sft, tmp_path):
    with pytest.raises(Diverged, match=r"has diverged.*Lower optim\.lr"):
        runs.here(tmp_path, *sft, "optim.lr=1e20", *more.split())
    assert runs.summary(tmp_path)["status"] == "failed" and not (tmp_path / "final").exists()
    *_, last = runs.metrics(tmp_path)
    assert last["skipped_updates"] and "loss" not in last and "perplexity" not in last


@pytest.mark.parametrize("more", ["optim.lr=1e6", "optim.lr=1e20 train.steps=1", "optim.lr=1e20 train.precision=fp16"])
def test_weights_that_are_ruined_without_a_skipped_update_are_not_saved(more, sft, tmp_path):
    with pytest.raises(Diverged, match="It has no checkpoint"):
        runs.here(tmp_path, *sft, "checkpoint.every=1", *more.split())


def test_a_stop_does_not_save_ruined_weights(sft, tmp_path, monkeypatch):
    def stop_in_the_evaluation(self, engine):
        self.context.peers.coordinator.is_asked_to_stop = self.context.steps[0] == 4
        self.context.peers.stop_if_asked()
        return {}

    runs.here(tmp_path, *sft)
    monkeypatch.setattr(supervised.Supervised, "evaluate", stop_in_the_evaluation)
    with pytest.raises(Diverged, match="step-3"):
        runs.here(tmp_path, *sft, "train.steps=4", "optim.lr=1e20")
    assert saved_steps(tmp_path) == [3]


def test_a_resume_with_only_bad_batches_keeps_its_checkpoint(sft, tmp_path, monkeypatch):
    runs.here(tmp_path, *sft)
    spoil_steps(monkeypatch, {4, 5, 6})
    with pytest.raises(Diverged, match=r"Every update since step 3 was skipped.*checkpoints/step-3"):
        runs.here(tmp_path, *sft, "train.steps=6")
    assert runs.summary(runs.here(tmp_path, *sft, "train.steps=4"))["status"] == "finished"


def test_a_last_evaluation_that_failed_is_made_under_the_mended_reward(small, tmp_path):
    code = "def f(completions, trainer_state):\n    assert CHECK\n    return [len(text) for text in completions]"
    words = [*small, runs.HELD_OUT, f"reward.function={tmp_path}/my.py:f", "algo=rloo"]
    (tmp_path / "my.py").write_text(code.replace("CHECK", "trainer_state.global_step < 3"))
    with pytest.raises(CannotLearn, match="saved at step 3"):
        runs.here(tmp_path / "run", *words)
    (tmp_path / "my.py").write_text(code.replace("CHECK", "True"))
    for steps in (3, 3, 4):
        rows = runs.metrics(runs.here(tmp_path / "run", *words, f"train.steps={steps}"))
        assert "eval/reward" in rows[3] and len(rows) == steps + 1


def test_a_held_out_loss_that_is_not_finite_is_shown_as_nan(tmp_path, capsys):
    with pytest.raises(Diverged, match="no longer finite"):
        runs.here(
            tmp_path, *CUSTOM, f"data.eval_dataset._target_={runs.module('Points')}", "optim.lr=1e38", "train.steps=1"
        )
    assert re.search(r"at step 1:  loss (NaN|inf)", capsys.readouterr().out)
    assert re.search(r"\d \N{RIGHTWARDS ARROW} NaN", (tmp_path / "report.html").read_text())


@pytest.mark.parametrize(
    "more", ["algo=dapo optim.lr=1e8", "algo=grpo optim.lr=1e30", "algo=ppo optim.lr=1e6 algo.critic_lr=1e-3"]
)
def test_rl_that_diverges_fails(more, small, tmp_path):
    with pytest.raises(Diverged):
        runs.here(tmp_path, *small, *more.split())
    assert not (tmp_path / "final").exists() and not saved_steps(tmp_path)


@pytest.mark.parametrize("saving", [["checkpoint.every=2"], ["checkpoint.every=1", "checkpoint.keep=1"]], ids=str)
def test_the_last_good_checkpoint_outlives_a_divergence(saving, sft, tmp_path):
    words = [*sft, *saving, "train.steps=14"]
    run = runs.here(tmp_path / "run", *words, "train.steps=6")
    with pytest.raises(Diverged, match=f"last good checkpoint is {run}/checkpoints/step-6"):
        runs.here(run, *words, "optim.lr=1e30")
    assert saved_steps(run)[-1] == 6
    runs.assert_same(runs.here(run, *words), runs.here(tmp_path / "whole", *words), tolerance=0)
    assert saved_steps(run) == saved_steps(tmp_path / "whole")


def test_a_run_with_no_gradient_fails_with_the_cause(small, tmp_path):
    words = [*small, "algo=grpo", runs.reward("constant"), "optim.weight_decay=0.1"]
    for _ in range(2):  # A second start has no step to take, and is no success either.
        with pytest.raises(CannotLearn, match=r"No step had a gradient\. All responses to each prompt had the same"):
            runs.here(tmp_path, *words)
        assert runs.summary(tmp_path)["status"] == "stopped"


@pytest.mark.parametrize(("epochs", "batch", "sizes"), [(3, 32, [30]), (1, 4, [4, 4, 2]), (2, 7, [7, 7, 6])])
def test_each_row_is_seen_once_in_each_epoch(epochs, batch, sizes, sft, tmp_path, monkeypatch):
    seen, samples = Counter(), supervised._samples
    monkeypatch.setattr(
        supervised, "_samples", lambda rows: seen.update(r.ids.tobytes() for r in rows) or samples(rows)
    )
    length = [f"train.epochs={epochs}", f"train.batch_size={batch}"]
    for name, words in {"sft": sft, "custom": CUSTOM}.items():
        rows = runs.metrics(runs.here(tmp_path / name, *by_epochs(words), *length))
        assert [row["global_batch_size"] for row in rows] == sizes and rows[-1]["epoch"] == epochs
    assert list(seen.values()) == [epochs] * 10


@pytest.mark.parametrize("algo", ["dapo", "grpo"])
def test_an_epoch_of_rl_ends_when_the_data_does(algo, small, tmp_path):
    words = [*by_epochs(small), f"algo={algo}", runs.reward("some_constant"), "train.epochs=2", runs.HELD_OUT]
    rows = runs.metrics(runs.here(tmp_path, *words, "optim.schedule=linear"))
    assert rows[-1]["epoch"] == 2 and "eval/reward" in rows[-1]
    assert len(rows) - 1 == 7 if algo == "grpo" else len(rows) - 1 < 5
    assert max(sample["group"] for step in runs.rollouts(tmp_path) for sample in step) < 20
    assert runs.metrics(runs.here(tmp_path, *words, "optim.schedule=linear")) == rows


def test_a_resume_counts_its_steps_from_its_place_and_compares_no_two_sets(sft, tmp_path, capsys):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"question": "a?", "answer": "b"}])
    run = runs.here(tmp_path / "run", *sft, "train.steps=2", "train.batch_size=1", runs.HELD_OUT)
    assert "Held-out loss: " in capsys.readouterr().out and runs.summary(run)["start"]
    words = [*by_epochs(sft), "train.batch_size=5", f"data.eval={other}"]
    rows = runs.metrics(runs.here(run, *words, "train.epochs=1"))
    assert [row["epoch"] for row in rows[1:]] == [0.1, 0.2, 0.7, 1]
    assert "Held-out loss: " not in capsys.readouterr().out and not runs.summary(run)["start"]
    assert re.search(r'<th>eval/loss<td class="text">[\d.]+</td>', (run / "report.html").read_text())
    last = runs.metrics(runs.here(run, *words, "train.epochs=2"))[-1]
    assert f"Held-out loss: {rows[-1]['eval/loss']:.4f} -> {last['eval/loss']:.4f}" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"past the end of this run\. Raise train\.epochs"):
        runs.here(run, *words, "train.epochs=1")


def test_scores_under_an_edited_reward_are_not_compared(small, tmp_path, capsys):
    code = "def f(completions):\n    return [len(text) * SCALE for text in completions]"
    words = [*small, runs.HELD_OUT, f"reward.function={tmp_path}/my.py:f"]
    for steps, scale in ((1, "1"), (2, "9")):
        (tmp_path / "my.py").write_text(code.replace("SCALE", scale))
        runs.here(tmp_path / "run", *words, f"train.steps={steps}")
    assert capsys.readouterr().out.count("Held-out reward: ") == 1
    assert runs.summary(tmp_path / "run")["measure_changes"] == [1]


def test_the_plan_gives_the_rate_at_which_a_run_goes_on(sft, tmp_path, capsys):
    words = [*sft, "optim.schedule=cosine"]
    runs.here(tmp_path, *words)
    rate = runs.metrics(runs.here(tmp_path, *words, "train.steps=4"))[-1]["lr"]
    assert rate == pytest.approx(0.01 * (1 + math.cos(math.pi * 3 / 4)) / 2)
    assert f"{rate:.3g} at step 4" in capsys.readouterr().out
