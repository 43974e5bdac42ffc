"""From scores to advantages. Pure functions; NaN marks a response without a score."""

import itertools

import numpy as np


def is_informative(scores: np.ndarray) -> bool:
    """Whether any response is better than another."""
    return len(np.unique(scores[~np.isnan(scores)])) > 1


def overlong_penalty(lengths: np.ndarray, max_new_tokens: int, buffer: int) -> np.ndarray:
    """0 until the last `buffer` tokens, then falling to -1 at the limit."""
    if buffer == 0:
        return np.zeros(len(lengths))
    return np.minimum(0.0, (max_new_tokens - buffer - lengths) / buffer)


def group_advantages(rewards: np.ndarray, scale: bool, baseline: str = "mean") -> np.ndarray:
    # Exact zeros matter: they are skipped, and the mean of equal numbers need not equal them.
    if not is_informative(rewards):
        return np.zeros(len(rewards))
    centred = np.nan_to_num(rewards - np.nanmean(rewards))
    if baseline == "leave-one-out":  # each reward minus the mean of the others
        count = np.count_nonzero(~np.isnan(rewards))
        centred *= count / (count - 1)
    return centred / (np.nanstd(rewards, ddof=1) + 1e-6) if scale else centred


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalized advantage estimation over the tokens of one response that carry loss."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    backwards = itertools.accumulate(deltas[::-1].tolist(), lambda later, delta: delta + gamma * lam * later)
    return np.array(list(backwards))[::-1]


def adapt_kl_coef(coef: float, kl: float, target: float, share_of_horizon: float) -> float:
    """The controller of Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences"."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(share_of_horizon, 1.0))
