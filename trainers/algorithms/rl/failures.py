"""How many responses may go without a score, and how many calls may fail, before the run stops.

Every rank has all grades, so all come to the same decision.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from trainers.algorithms.rl.group import Group
from trainers.config.errors import CannotLearn

log = logging.getLogger(__name__)

WINDOW = 100  # A share of fewer prompts says little, so those of earlier steps count too.
MIN_FAILED_CALLS = 8  # That fewer have all failed says little.

# The fields of `_Counts` for each recent prompt, as checkpoints store them.
History = list[list[int]]


class _Counts(NamedTuple):
    responses: int
    failed: int
    scored: int


def check_failures(groups: Sequence[Group], limit: float, earlier: History, expects_scores: bool = True) -> History:
    """Report the groups' failures, and raise CannotLearn if there are too many. Return the next call's history."""
    latest = [list(_count(group)) for group in groups]
    window = [*earlier, *latest][-max(WINDOW, len(latest)) :]
    recent = _add_up(window)
    new = _add_up(latest)

    if expects_scores and not recent.scored and len(window) > 1:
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
    elif expects_scores and new.scored < new.responses:
        log.warning(
            "The reward returns None for some responses. It teaches nothing of them; see reward/not_applicable."
        )
    return window[-WINDOW:]


def check_calls(groups: Sequence[Group], earlier: int, max_reply_tokens: int) -> int:
    """Raise CannotLearn if every call of a tool fails. Return how many have, in the steps that had no other.

    A call that fails among others that work is part of the task, and the model learns from its message.
    """
    episodes = [(group, episode) for group in groups for episode in group.episodes]
    if any(episode.cut_results for _, episode in episodes):
        log.warning(
            f"Some tools' results are cut at rollout.max_reply_tokens={max_reply_tokens}. Raise it to show more."
        )
    failed_calls = sum(episode.failed_calls for _, episode in episodes)
    if not failed_calls or failed_calls < sum(episode.calls for _, episode in episodes):
        return 0

    group, error = next((group, episode.first_call_error) for group, episode in episodes if episode.failed_calls)
    cause = f"On {group.prompt.row.origin}, {error}."
    failed = earlier + failed_calls
    if failed >= max(MIN_FAILED_CALLS, len(episodes) // 2):
        raise CannotLearn(
            f"All of the last {failed} calls of tools have failed. {cause} Mend the tool, or teach the model to call "
            "it by SFT first."
        )
    log.warning(f"Every call of a tool in a step has failed. {cause}")
    return failed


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
    return "environment or agent" if len(dropped) == len(failed) else "reward, environment or agent"


def _cause(groups: Sequence[Group]) -> str:
    """Return a sentence on the first failure."""
    for group in groups:
        for grade in group.grades:
            if grade.failure:
                return f"On {group.prompt.row.origin}, it {grade.failure}."
    return f"On {groups[0].prompt.row.origin}, it returned None."
