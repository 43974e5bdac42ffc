"""reward.max_failed: how many responses may go without a score before the run stops.

Every rank has all groups, so all come to the same decision.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from trainers.algorithms.rl.group import Group
from trainers.config.errors import CannotLearn

log = logging.getLogger(__name__)

WINDOW = 100  # A share of fewer prompts says little, so those of earlier steps count too.

# The fields of `_Counts` for each recent prompt, as checkpoints store them.
History = list[list[int]]


class _Counts(NamedTuple):
    responses: int
    failed: int
    scored: int


def check_failures(groups: Sequence[Group], limit: float, earlier: History) -> History:
    """Report the groups' failures, and raise CannotLearn if there are too many. Return the next call's history."""
    latest = [list(_count(group)) for group in groups]
    window = [*earlier, *latest][-max(WINDOW, len(latest)) :]
    recent = _add_up(window)
    new = _add_up(latest)

    if not recent.scored and len(window) > 1:
        outcome = "failed on" if recent.failed else "gave no score to"
        raise CannotLearn(f"The {_culprit(groups)} {outcome} all {recent.responses} responses. {_cause(groups)}")
    if new.failed:
        # One timeout fails all the responses to a prompt, which in a small batch is above any share.
        failed_prompts = sum(1 for counts in window if _Counts(*counts).failed)
        is_isolated = limit > 0 and failed_prompts == 1
        if recent.failed > limit * recent.responses and not is_isolated:
            raise CannotLearn(
                f"There were failures on {recent.failed} of the last {recent.responses} responses, which is more than "
                f"reward.max_failed={limit:g} allows. The latest are of the {_culprit(groups)}. {_cause(groups)} "
                "Mend it, or raise that share."
            )
        log.warning(f"The {_culprit(groups)} failed on {new.failed} of {new.responses} responses. {_cause(groups)}")
    elif new.scored < new.responses:
        log.warning("The reward returns None for some responses. They are not trained on; see reward/not_applicable.")
    return window[-WINDOW:]


def _count(group: Group) -> _Counts:
    return _Counts(
        responses=len(group.grades),
        failed=sum(1 for grade in group.grades if grade.failure),
        scored=sum(grade.has_score for grade in group.grades),
    )


def _add_up(history: History) -> _Counts:
    return _Counts(*(sum(column) for column in zip(*history, strict=True)))


def _culprit(groups: Sequence[Group]) -> str:
    failed = [grade for group in groups for grade in group.grades if grade.failure]
    dropped = [grade for grade in failed if grade.is_dropped]
    if not dropped:
        return "reward"
    return "environment" if len(dropped) == len(failed) else "reward or the environment"


def _cause(groups: Sequence[Group]) -> str:
    """Return a sentence on the first failure."""
    for group in groups:
        for grade in group.grades:
            if grade.failure:
                return f"On {group.prompt.row.origin}, it {grade.failure}."
    return f"On {groups[0].prompt.row.origin}, it returned None."
