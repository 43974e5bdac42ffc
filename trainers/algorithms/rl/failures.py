"""reward.max_failed: how many responses may go without a score before the run stops.

Every rank has all groups, so all come to the same decision.
"""

import logging
from collections.abc import Sequence

from trainers.algorithms.rl.rollouts import Group
from trainers.config.errors import CannotLearn

log = logging.getLogger(__name__)

WINDOW = 100  # Prompts. A share of a smaller batch says little, so the prompts before it count too.

# For each prompt, the numbers of its responses in all, that have failed, and that have a score.
History = list[list[int]]


def check_failures(groups: Sequence[Group], limit: float, earlier: History) -> History:
    """Report the groups' failures, and raise CannotLearn if there are too many. Return the next call's history."""
    counts = [_counts(group) for group in groups]
    window = [*earlier, *counts][-max(WINDOW, len(counts)) :]
    total, failed, scored = (sum(column) for column in zip(*window, strict=True))
    new_total, new_failed, new_scored = (sum(column) for column in zip(*counts, strict=True))
    if not scored and len(window) > 1:
        outcome = "failed on" if failed else "gave no score to"
        raise CannotLearn(f"The {_culprit(groups)} {outcome} all {total} responses. {_cause(groups)}")
    if new_failed:
        # One timeout fails all the responses to a prompt, which in a small batch is above any share.
        is_stray = limit > 0 and sum(1 for _, failures, _ in window if failures) == 1
        if failed > limit * total and not is_stray:
            raise CannotLearn(
                f"There were failures on {failed} of the last {total} responses, which is more than "
                f"reward.max_failed={limit:g} allows. The latest are of the {_culprit(groups)}. {_cause(groups)} "
                "Mend it, or raise that share."
            )
        log.warning(f"The {_culprit(groups)} failed on {new_failed} of {new_total} responses. {_cause(groups)}")
    elif new_scored < new_total:
        log.warning("The reward returns None for some responses. They are not trained on; see reward/not_applicable.")
    return window[-WINDOW:]


def _counts(group: Group) -> list[int]:
    failed = sum(1 for grade in group.grades if grade.failure)
    return [len(group.grades), failed, sum(grade.has_score for grade in group.grades)]


def _culprit(groups: Sequence[Group]) -> str:
    dropped = {grade.is_dropped for group in groups for grade in group.grades if grade.failure}
    if len(dropped) > 1:
        return "reward or the environment"
    return "environment" if True in dropped else "reward"


def _cause(groups: Sequence[Group]) -> str:
    for group in groups:
        for grade in group.grades:
            if grade.failure:
                return f"On {group.prompt.row.origin}, it {grade.failure}."
    return f"On {groups[0].prompt.row.origin}, it returned None."
