"""Against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from trainers.algorithms.losses import policy
from trainers.algorithms.losses.aggregation import sequence_mean, token_weights
from trainers.algorithms.losses.kl import adapt_kl_coef, kl_estimate
from trainers.algorithms.losses.value import value_loss
from trainers.algorithms.rl.advantages import gae, group_advantages, is_informative, overlong_penalty


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope", "is_clipped"),
    [
        (1.0, 2.0, -2.0, -2.0, False),
        (1.25, 2.0, -2.5, -2.5, False),  # above 1 + low, but below 1 + high
        (1.5, 2.0, -2.56, 0.0, True),
        (0.5, 2.0, -1.0, -1.0, False),
        (0.75, -2.0, 1.6, 0.0, True),  # above 1 - high, but below 1 - low
        (5.0, -2.0, 10.0, 10.0, False),
        (12.0, -2.0, 20.0, 0.0, False),  # the dual clip
        (math.exp(200), -2.0, 20.0, 0.0, False),
        (3.0, 0.0, 0.0, 0.0, False),
    ],
)
def test_policy_loss(ratio, advantage, loss, slope, is_clipped):
    log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
    bounds = {"clip_low": 0.2, "clip_high": 0.28, "clip_dual": 10.0}
    value, metrics = policy.clip(log_ratio, torch.zeros(1), torch.tensor([advantage]), **bounds)
    value.backward()
    assert (value.item(), log_ratio.grad.item()) == pytest.approx((loss, slope))
    assert metrics["pg_clipfrac"].item() == is_clipped


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope", "is_capped"),
    [(1.0, 2.0, -2.0, False), (0.5, -2.0, 1.0, False), (1.5, 2.0, -2.56, True), (math.exp(200), -2.0, 2.56, True)],
)
def test_cispo_caps_the_weight_and_keeps_the_gradient(ratio, advantage, slope, is_capped):
    log_probs = torch.tensor([-0.5], requires_grad=True)
    old_log_probs = torch.tensor([-0.5 - math.log(ratio)])
    value, metrics = policy.cispo(log_probs, old_log_probs, torch.tensor([advantage]), clip_high=0.28)
    value.backward()
    assert (value.item(), log_probs.grad.item()) == pytest.approx((-0.5 * slope, slope))
    assert metrics["pg_clipfrac"].item() == is_capped


@pytest.mark.parametrize(
    ("estimator", "difference", "expected"),
    [("k2", -3.0, 4.5), ("k3", 0.0, 0.0), ("k3", 1.0, 0.367879), ("k3", -1.0, 0.718282), ("k3", -500.0, 10.0)],
)
def test_kl_estimate(estimator, difference, expected):
    log_ratio = torch.tensor(difference, requires_grad=True)
    value = kl_estimate(log_ratio, estimator)
    value.backward()
    assert value.item() == pytest.approx(expected, abs=1e-6)
    assert log_ratio.grad.isfinite()


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("token-mean", [0.1, 0.1, 0]), ("seq-mean-token-mean", [1 / 2, 1 / 18, 0]), ("seq-mean-token-sum", [0.5, 0.5, 0])],
)
def test_token_weights(aggregation, expected):
    assert token_weights([1, 9, 0], aggregation) == pytest.approx(expected)
    assert token_weights([0, 0], aggregation).tolist() == [0, 0]


def test_group_advantages():
    rewards = np.array([1.0, 0.0, 0.0, 0.0])  # mean 1/4, unbiased deviation 1/2
    assert group_advantages(rewards, scale=True) == pytest.approx(np.array([0.75, -0.25, -0.25, -0.25]) / 0.500001)
    assert group_advantages(rewards, scale=False) == pytest.approx([0.75, -0.25, -0.25, -0.25])


def test_equal_rewards_have_advantages_of_exactly_zero():
    assert not group_advantages(np.full(3, 0.1), scale=True).any()


def test_a_response_without_a_score_is_in_no_baseline():
    assert group_advantages(np.array([3.0, np.nan, 1.0]), scale=False).tolist() == [1, 0, -1]
    assert not is_informative(np.array([1.0, np.nan, 1.0]))


def test_overlong_penalty():
    assert overlong_penalty(np.array([1, 80, 85, 100]), 100, 20).tolist() == [0, 0, -0.25, -1]
    assert overlong_penalty(np.array([100]), 100, 0).tolist() == [0]


def test_dr_grpo_divides_by_a_constant():
    assert token_weights([1, 9], "seq-mean-token-sum-norm", max_length=10) == pytest.approx([0.05, 0.05])


def test_leave_one_out():
    assert group_advantages(np.array([6.0, 0, np.nan, 3]), False, "leave-one-out").tolist() == [4.5, -4.5, 0, 0]


def test_sequence_mean():
    assert sequence_mean(torch.tensor([5.0, 1, 2, 6]), [1, 3]).tolist() == [5, 3, 3, 3]


def test_gae():
    rewards, values = np.array([0.0, -1, 2]), np.array([0.5, 1, 1])
    assert gae(rewards, values, 1, 1).tolist() == [0.5, 0, 1]  # the rewards to come, less the value
    # The deltas are 0, -1.5 and 1, and each counts a quarter as much for the token before it.
    assert gae(rewards, values, 0.5, 0.5).tolist() == [-0.3125, -1.25, 1]


@pytest.mark.parametrize(
    ("value", "loss", "slope"),
    [(0.2, 1.62, -1.8), (1.0, 1.125, 0.0), (-1.0, 4.5, -3.0)],
    ids=["within the clip", "too far towards the return", "too far away from it"],
)
def test_value_loss(value, loss, slope):
    values = torch.tensor([value], requires_grad=True)
    found, is_clipped = value_loss(values, torch.zeros(1), torch.tensor([2.0]), 0.5)
    found.backward()
    assert (found.item(), values.grad.item()) == pytest.approx((loss, slope)) and is_clipped == (slope == 0)


@pytest.mark.parametrize(("kl", "expected"), [(0.11, 2.1), (9.0, 2.2), (0.0, 1.8)])
def test_adaptive_kl(kl, expected):
    assert adapt_kl_coef(2.0, kl, target=0.1, share_of_horizon=0.5) == pytest.approx(expected)
