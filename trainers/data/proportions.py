"""Blending and splitting data in given proportions, for rows and for tokens alike."""

from collections.abc import Sequence

import numpy as np

TRAIN_PART = 0  # The entries of `data.split` are in this order.
EVAL_PART = 1


def furthest_behind(weights: Sequence[float], counts: Sequence[int]) -> int:
    """Return the source to draw from next, given how often each has been drawn from."""
    fractions = np.array(weights) / sum(weights)
    expected_counts = fractions * max(sum(counts), 1)
    return int(np.argmax(expected_counts - counts))


def part_bounds(size: int, weights: Sequence[float], part: int) -> tuple[int, int]:
    """Return where a part starts and stops, if `size` items are cut in order by the weights."""
    total = sum(weights)
    start = round(size * sum(weights[:part]) / total)
    stop = round(size * sum(weights[: part + 1]) / total)
    return start, stop
