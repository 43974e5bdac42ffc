"""Notices when `rollout.max_new_tokens` is so low that a run cannot learn."""

import logging
from collections.abc import Sequence

import numpy as np

from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.group import Group
from trainers.config.errors import CannotLearn
from trainers.config.reward_mix import judges_final_answer
from trainers.config.schema import Config

log = logging.getLogger(__name__)

# The data and the model of the default run, which is meant to learn to be brief.
TOY_RUN = ("arithmetic", "HuggingFaceTB/SmolLM2-135M-Instruct")


class TruncationCheck:
    """Warns when most responses are cut off, and stops a run in which all are, step after step."""

    def __init__(self, config: Config, has_stop_token: bool) -> None:
        self._config = config
        self._has_stop_token = has_stop_token
        self._is_expected = (config.data.source, config.model.path) == TOY_RUN
        self._has_warned = False

    def wastes_step(self, groups: Sequence[Group]) -> bool:
        """Return whether every response was cut off, in a run that cannot learn from their beginnings."""
        if self._is_expected or not self._has_stop_token:  # With no stop token, no limit would be long enough.
            return False
        if _truncated_fraction(groups) < 1:
            return False
        if self._config.algo.mask_truncated:
            return True
        if self._config.algo.teacher:  # It scores every token.
            return False
        if judges_final_answer(self._config.reward):
            return True  # A response that never came to its answer is right only by chance.
        return not is_informative(np.concatenate([group.scores for group in groups]))

    def stop_if_hopeless(self, cut_steps: int, empty_steps: int) -> None:
        """Raise CannotLearn after too many wasted steps in a row.

        Dynamic sampling may be about to stop the run first. If the cuts are the cause, this says so in its place.
        """
        algo = self._config.algo
        if not algo.max_cut_steps:
            return
        explains_empty_steps = cut_steps >= empty_steps >= algo.max_empty_steps
        if cut_steps >= algo.max_cut_steps or explains_empty_steps:
            raise CannotLearn(
                f"For {cut_steps} steps in a row, every response was cut off at "
                f"rollout.max_new_tokens={self._config.rollout.max_new_tokens}. Raise it: a model that thinks before "
                "it answers needs thousands of tokens. If the cuts are meant, set algo.max_cut_steps=0."
            )

    def warn_once(self, groups: Sequence[Group]) -> None:
        """Warn the first time that most of a step's responses are cut off."""
        fraction = _truncated_fraction(groups)
        if fraction <= 0.5 or self._is_expected or self._has_warned or not self._config.algo.needs.reward:
            return
        self._has_warned = True
        log.warning(
            f"{fraction:.0%} of responses are cut off at rollout.max_new_tokens={self._config.rollout.max_new_tokens}. "
            "Raise it, unless the model is meant to learn to be brief."
        )


def _truncated_fraction(groups: Sequence[Group]) -> float:
    return float(np.mean([episode.is_truncated for group in groups for episode in group.episodes]))
