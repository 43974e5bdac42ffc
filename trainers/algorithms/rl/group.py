"""What a rollout makes of one prompt. Every rank has its scores and sizes, and only one has its tokens."""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trainers.data.tokenized.prompts import Prompt
from trainers.rewards.base import Grade
from trainers.rollout.episode import Episode, Trajectory


class TrajectorySize(NamedTuple):
    """All that is needed to weigh a trajectory's tokens, and to choose the rank that trains them."""

    prompt_tokens: int
    response_tokens: int
    own_tokens: int  # Those that the model has drawn.
    prompt_checksum: int  # Neighbours with the same prompt compute it once.

    @classmethod
    def of(cls, trajectory: Trajectory) -> "TrajectorySize":
        return cls(
            prompt_tokens=len(trajectory.prompt_ids),
            response_tokens=len(trajectory.response.ids),
            own_tokens=int(trajectory.is_own.sum()),
            prompt_checksum=zlib.crc32(np.asarray(trajectory.prompt_ids, np.int32).tobytes()),
        )


class EpisodeSummary(NamedTuple):
    """What every rank knows of an `Episode`. It does not grow with the episode's length."""

    sizes: tuple[TrajectorySize, ...]
    is_finished: bool = True
    is_truncated: bool = False
    is_finite: bool = True  # None of its last log-probs is NaN.
    is_dropped: bool = False
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    first_call_error: str | None = None
    cut_results: int = 0
    stale_token_steps: int = 0

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeSummary":
        response = episode.last.response
        return cls(
            sizes=tuple(map(TrajectorySize.of, episode.trajectories)),
            is_finished=episode.is_finished,
            is_truncated=bool(response.truncated),
            is_finite=not np.isnan(response.log_probs).any(),
            is_dropped=bool(episode.failure),
            turns=episode.turns,
            calls=episode.calls,
            failed_calls=len(episode.call_errors),
            first_call_error=next(iter(episode.call_errors), None),
            cut_results=episode.cut_results,
            stale_token_steps=episode.stale_token_steps,
        )

    @property
    def own_tokens(self) -> int:
        return sum(size.own_tokens for size in self.sizes)

    @property
    def length(self) -> int:
        """The tokens of its longest response."""
        return max(size.response_tokens for size in self.sizes)


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, with their grades."""

    position: int  # Its prompt's place in the stream.
    prompt: Prompt
    episodes: list[EpisodeSummary]
    grades: list[Grade]  # There are none until its last episode has ended. Only the holder has their `extras`.
    holder: int = 0  # The rank that has sampled it.
    held: list[Episode] | None = None  # The holder has the episodes themselves.

    @property
    def is_finished(self) -> bool:
        return all(episode.is_finished for episode in self.episodes)

    @property
    def whole_episodes(self) -> list[Episode]:
        """The episodes with their tokens and messages, on a rank that has them."""
        assert self.held is not None, f"only rank {self.holder} has the tokens of this group"
        return self.held

    @property
    def scores(self) -> np.ndarray:
        """The reward function's score for each response, or NaN where it gave none."""
        return np.array([grade.score for grade in self.grades])

    def with_default_score(self, score: float) -> "Group":
        """Return the group as if the reward had given this score wherever it gave none."""
        grades = [grade if grade.has_score else replace(grade, score=score) for grade in self.grades]
        return replace(self, grades=grades)
