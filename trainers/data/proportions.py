"""Dividing data by weights, for rows and for tokens alike."""

from collections.abc import Sequence

import numpy as np


def furthest_behind(weights: Sequence[float], counts: Sequence[int]) -> int:
    """The source to draw from next, given how often each has been."""
    return int(np.argmax(np.array(weights) / sum(weights) * max(sum(counts), 1) - counts))


def edges(size: int, weights: Sequence[float], part: int) -> tuple[int, int]:
    """Where a part starts and stops, if that many items are cut in order."""
    start, stop = (round(size * sum(weights[:index]) / sum(weights)) for index in (part, part + 1))
    return start, stop
