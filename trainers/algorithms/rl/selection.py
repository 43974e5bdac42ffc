"""Dynamic sampling: which groups make a step's batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.rollouts import Group


@dataclass(frozen=True)
class Selection:
    kept: list[Group]
    seen: list[Group]  # from the cursor to the last one kept, or all if the batch is short


def select_informative(
    collect: Callable[[range], list[Group]], candidates: range, batch_size: int, kept_fraction: float
) -> Selection:
    """The first `batch_size` informative groups of `candidates`, in stream order.

    `kept_fraction` is a guess. It sizes the rounds, and has no effect on which groups are kept.
    """
    kept: list[Group] = []
    seen: list[Group] = []
    while len(kept) < batch_size and len(seen) < len(candidates):
        # The guess counts for one batch of evidence, and this step's own groups for the rest.
        expected = (len(kept) + kept_fraction * batch_size) / (len(seen) + batch_size)
        size = math.ceil((batch_size - len(kept)) / max(expected, 1 / len(candidates)))
        for group in collect(candidates[len(seen) :][:size]):
            if len(kept) < batch_size:
                seen.append(group)
                if is_informative(group.scores):
                    kept.append(group)
        if len(seen) > 1 and all(grade.failure for group in seen for grade in group.grades):
            break  # the reward is broken, and more samples will not mend it
    return Selection(kept, seen)
