"""From the scores of a group to its advantages. Pure functions; NaN marks a response without a score."""

import numpy as np


def is_informative(scores: np.ndarray) -> bool:
    """Whether any response is better than another."""
    return len(np.unique(scores[~np.isnan(scores)])) > 1


def overlong_penalty(lengths: np.ndarray, max_new_tokens: int, buffer: int) -> np.ndarray:
    """0 until the last `buffer` tokens, then falling to -1 at the limit."""
    if buffer == 0:
        return np.zeros(len(lengths))
    return np.minimum(0.0, (max_new_tokens - buffer - lengths) / buffer)


def group_advantages(rewards: np.ndarray, scale: bool) -> np.ndarray:
    # Exact zeros matter: they are skipped, and the mean of equal numbers need not equal them.
    if not is_informative(rewards):
        return np.zeros(len(rewards))
    centred = np.nan_to_num(rewards - np.nanmean(rewards))
    return centred / (np.nanstd(rewards, ddof=1) + 1e-6) if scale else centred
