"""What a rollout makes of one prompt."""

from dataclasses import dataclass, replace

import numpy as np

from trainers.data.tokenized.prompts import Prompt
from trainers.rewards.base import Grade
from trainers.rollout.base import Response


@dataclass(frozen=True)
class Group:
    """The responses to one prompt, with their grades. Every rank has every group."""

    position: int  # Its prompt's place in the stream.
    prompt: Prompt
    responses: list[Response]
    grades: list[Grade]
    tool_calls: int = 0

    @property
    def scores(self) -> np.ndarray:
        """The reward function's score for each response, or NaN where it gave none."""
        return np.array([grade.score for grade in self.grades])

    def with_default_score(self, score: float) -> "Group":
        """Return the group as if the reward had given this score wherever it gave none."""
        grades = [grade if grade.has_score else replace(grade, score=score) for grade in self.grades]
        return replace(self, grades=grades)
