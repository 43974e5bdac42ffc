"""Dynamic sampling: which groups make a step's batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.group import Group


@dataclass(frozen=True)
class Selection:
    kept: list[Group]  # Those that are trained on.
    seen: list[Group]  # From the cursor to the last one kept, or all if the batch is short.


def select_informative(
    collect: Callable[[range], list[Group]], candidates: range, batch_size: int, kept_fraction: float
) -> Selection:
    """Return the first `batch_size` informative groups of `candidates`, in stream order.

    `kept_fraction` is a guess. It sizes the rounds, and has no effect on which groups are kept.
    """
    kept: list[Group] = []
    seen: list[Group] = []
    while len(kept) < batch_size and len(seen) < len(candidates):
        # The guess counts for one batch of evidence, and this step's own groups for the rest.
        expected_fraction = (len(kept) + kept_fraction * batch_size) / (len(seen) + batch_size)
        expected_fraction = max(expected_fraction, 1 / len(candidates))
        round_size = math.ceil((batch_size - len(kept)) / expected_fraction)

        for group in collect(candidates[len(seen) : len(seen) + round_size]):
            if len(kept) == batch_size:
                break
            seen.append(group)
            if is_informative(group.scores):
                kept.append(group)

        have_all_failed = all(grade.failure for group in seen for grade in group.grades)
        if len(seen) > 1 and have_all_failed:
            break  # The reward is broken, and more samples will not mend it.
    return Selection(kept, seen)
