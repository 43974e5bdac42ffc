"""What a rollout makes of one prompt."""

from dataclasses import dataclass, replace

import numpy as np

from trainers.data.tokenized.prompts import Prompt
from trainers.rewards.base import Grade
from trainers.rollout.base import Response
from trainers.rollout.episode import Episode


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, with their grades. Every rank has every group."""

    position: int  # Its prompt's place in the stream.
    prompt: Prompt
    episodes: list[Episode]
    grades: list[Grade]  # There are none until its last episode has ended.

    @property
    def is_finished(self) -> bool:
        return all(episode.is_finished for episode in self.episodes)

    @property
    def responses(self) -> list[Response]:
        """The response with which each episode ends."""
        return [episode.last.response for episode in self.episodes]

    @property
    def scores(self) -> np.ndarray:
        """The reward function's score for each response, or NaN where it gave none."""
        return np.array([grade.score for grade in self.grades])

    def with_default_score(self, score: float) -> "Group":
        """Return the group as if the reward had given this score wherever it gave none."""
        grades = [grade if grade.has_score else replace(grade, score=score) for grade in self.grades]
        return replace(self, grades=grades)
