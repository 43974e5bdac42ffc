"""Dynamic sampling: which groups make a step's batch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.group import Group


@dataclass(frozen=True)
class Selection:
    kept: list[Group]  # Those that are trained on.
    seen: list[Group]  # The finished ones, up to the last one kept, or all if the batch is short.
    unfinished: list[Group]  # Under partial rollouts, these go on in the next step.
    is_short: bool = False  # The candidates have run out.

    def with_finished(self, groups: list[Group], only_informative: bool) -> "Selection":
        """Return the selection once its unfinished groups have become these."""
        kept = [group for group in groups if is_informative(group.scores) or not only_informative]
        in_order = functools.partial(sorted, key=lambda group: group.position)
        return Selection(in_order(self.kept + kept), in_order(self.seen + groups), [], self.is_short)


def select_all(groups: list[Group]) -> Selection:
    finished = [group for group in groups if group.is_finished]
    return Selection(finished, finished, [group for group in groups if not group.is_finished])


def select_informative(
    collect: Callable[[range], list[Group]], candidates: range, batch_size: int, kept_fraction: float
) -> Selection:
    """Return the first `batch_size` informative groups of `candidates`, in stream order.

    `kept_fraction` is the share of groups that were kept of late. It sizes the rounds, which has no effect on the
    result. Under partial rollouts a new group that is still unfinished also counts as that share of an informative
    one. The groups of earlier steps, with which `collect` begins its first round, were counted when they were new.
    """
    taken: list[Group] = []
    new_count = 0
    informative_count = 0.0
    while informative_count < batch_size and new_count < len(candidates):
        # The guess counts for one batch of evidence, and this step's own groups for the rest.
        expected_fraction = (informative_count + kept_fraction * batch_size) / (new_count + batch_size)
        expected_fraction = max(expected_fraction, 1 / len(candidates))
        round_size = math.ceil((batch_size - informative_count) / expected_fraction)

        for group in collect(candidates[new_count : new_count + round_size]):
            if informative_count >= batch_size:
                break
            taken.append(group)
            if group.position in candidates:
                new_count += 1
                informative_count += is_informative(group.scores) if group.is_finished else kept_fraction

        seen = select_all(taken).seen
        if len(seen) > 1 and all(grade.failure for group in seen for grade in group.grades):
            break  # The reward is broken, and more samples will not mend it.

    everything = select_all(taken)
    kept = [group for group in everything.seen if is_informative(group.scores)]
    return Selection(kept, everything.seen, everything.unfinished, is_short=informative_count < batch_size)
