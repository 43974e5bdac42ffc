"""A user's policy loss and advantage. test_policy_gradient.py holds what they train to the formulas."""

import numpy as np
import pytest

from tests.support import runs
from tests.support.functions import own
from trainers.algorithms.rl.functions import advantage_function
from trainers.config.errors import ConfigError, RunError
from trainers.run.run_files import saved_steps


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([own("algo.policy_loss", "averaged")], r"one value for each token, .* shape \[\]"),
        ([own("algo.policy_loss", "whitened")], "depends on other tokens"),
        ([own("algo.policy_loss", "detached")], "without a gradient"),
        ([own("algo.policy_loss", "with_entropy")], "actor/entropy is logged already"),
        ([own("algo.policy_loss", "listed")], r"fails when called as f\(log_probs, old_log_probs, advantages\)"),
        ([own("algo.advantage", "listed")], "for 4 rewards it returned a value of type list"),
        ([own("algo.advantage", "averaged")], r"fails when called as f\(rewards\)"),
        ([own("algo.advantage", "median"), "algo.options.pull=1"], "algo.options.pull has no effect"),
        ([own("algo.policy_loss", "detached"), "algo=rloo", "algo.clip_high=0.28"], "algo.clip_high has no effect"),
        ([own("algo.policy_loss", "detached"), "algo=gspo"], "without a gradient"),  # Its clips are not the user's.
        ([own("algo.advantage", "median"), "algo=ppo"], "algo.advantage has no effect"),
        (["algo.policy_loss=cispo", "algo.clip_low=0.1"], "algo.clip_low has no effect"),
        (["algo.policy_loss=importance_ratio"], "must be clip, cispo"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_read(words, message, small, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *small, f"model.path={tmp_path}/absent", *words)


def test_an_advantage_sees_only_the_responses_that_have_a_score():
    advantage = advantage_function(runs.job(own("algo.advantage", "median")).config.algo, 4)
    assert advantage(np.array([5, np.nan, 1, 2])).tolist() == [3, 0, -1, 0]
    assert advantage(np.array([np.nan, 7])).tolist() == [0, 0]


def test_advantages_that_are_not_finite_stop_the_run_and_lose_no_step(small, tmp_path):
    words = ["algo=grpo", runs.reward("some_constant"), "data.shuffle=false", "train.batch_size=1"]
    with pytest.raises(RunError, match=r"returned \[nan, nan, nan, nan\] for the rewards \[0.5, 0.5, 0.5, 0.5\]"):
        runs.here(tmp_path, *small, *words, own("algo.advantage", "standardized"))
    assert saved_steps(tmp_path) == [1]


def test_own_functions_work_with_lora_and_resume(small, tmp_path, capsys):
    functions = [own("algo.policy_loss", "pulled"), own("algo.advantage", "median"), "algo.options.scale=2"]
    runs.assert_resumes(tmp_path, *small, *functions, "algo.entropy_coef=0.1", "model.lora.rank=2")
    row = runs.metrics(tmp_path / "whole")[0]
    assert row["actor/likelihood"] < -1 and "actor/pg_clipfrac" not in row
    plan = capsys.readouterr().out
    assert "pulled(clip_high=0.28)" in plan and "median(scale=2)" in plan


def test_ppo_takes_the_policy_loss_and_the_entropy_bonus(small, tmp_path):
    words = [*small, "algo=ppo", "train.steps=1"]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *words))
    changed = [own("algo.policy_loss", "pulled"), "algo.options.pull=0.5", "algo.entropy_coef=0.25"]
    (row,) = runs.metrics(runs.here(tmp_path / "own", *words, *changed))
    expected = plain["loss"] + 0.5 * row["actor/likelihood"] - 0.25 * plain["actor/entropy"]
    assert row["loss"] == pytest.approx(expected, abs=1e-5)
