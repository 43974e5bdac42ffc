"""From rewards to advantages, as pure functions. NaN marks a response that has no score."""

import numpy as np


def is_informative(scores: np.ndarray) -> bool:
    """Return whether any response of a group is better than another."""
    known_scores = scores[~np.isnan(scores)]
    return len(np.unique(known_scores)) > 1


def overlong_penalty(lengths: np.ndarray, max_new_tokens: int, buffer: int) -> np.ndarray:
    """Return DAPO's length penalty. It is 0 until the last `buffer` tokens, and falls to -1 at the limit."""
    if buffer == 0:
        return np.zeros(len(lengths))
    free_length = max_new_tokens - buffer
    return np.minimum(0.0, (free_length - lengths) / buffer)


def group_advantages(rewards: np.ndarray, scale: bool, baseline: str = "mean") -> np.ndarray:
    """Return how much better than its group's baseline each response is."""
    # Exact zeros matter, since they are skipped, and the mean of equal numbers need not equal them.
    if not is_informative(rewards):
        return np.zeros(len(rewards))
    advantages = np.nan_to_num(rewards - np.nanmean(rewards))
    if baseline == "leave-one-out":  # This comes to each reward minus the mean of the others.
        count = np.count_nonzero(~np.isnan(rewards))
        advantages *= count / (count - 1)
    if scale:
        advantages /= np.nanstd(rewards, ddof=1) + 1e-6
    return advantages


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Return the generalized advantage estimates of one response. The arrays have one item for each trained token."""
    next_values = np.append(values[1:], 0.0)
    td_errors = rewards + gamma * next_values - values

    advantage = 0.0
    backwards = []
    for td_error in reversed(td_errors.tolist()):
        advantage = td_error + gamma * lam * advantage
        backwards.append(advantage)
    return np.array(backwards[::-1])
