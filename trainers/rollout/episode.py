"""What one sample of a prompt comes to: the ids that were drawn, and what happened between the model's turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainers.data.chat.messages import Messages
from trainers.rollout.base import Response


@dataclass(frozen=True)
class Trajectory:
    """One sequence of ids as the model has read it: a prompt, and a response in which turns and replies alternate."""

    prompt_ids: np.ndarray
    response: Response = field(default_factory=lambda: Response(np.zeros(0, np.int32), np.zeros(0, np.float32), False))

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt_ids, self.response.ids])

    @property
    def is_own(self) -> np.ndarray:
        """Which ids of the response the model has drawn, as [response tokens]."""
        if self.response.is_own is None:
            return np.ones(len(self.response.ids), dtype=bool)
        return self.response.is_own.astype(bool)

    @property
    def turn_start(self) -> int:
        """The index in `ids` at which the model's latest turn begins."""
        added = np.flatnonzero(~self.is_own)
        return len(self.prompt_ids) + (int(added[-1]) + 1 if len(added) else 0)

    def with_drawn(self, drawn: Response) -> "Trajectory":
        """Return the trajectory with tokens of the model's own at its end."""
        return self._extended(drawn.ids, drawn.log_probs, is_own=True).ended(drawn.truncated)

    def with_added(self, ids: Sequence[int] | np.ndarray) -> "Trajectory":
        """Return the trajectory with tokens at its end that carry no loss."""
        return self._extended(np.asarray(ids), np.zeros(len(ids)), is_own=False)

    def ended(self, truncated: bool) -> "Trajectory":
        return replace(self, response=replace(self.response, truncated=truncated))

    def _extended(self, ids: np.ndarray, log_probs: np.ndarray, is_own: bool) -> "Trajectory":
        mask = np.append(self.is_own, np.full(len(ids), is_own))
        response = Response(
            ids=np.append(self.response.ids, ids).astype(np.int32),
            log_probs=np.append(self.response.log_probs, log_probs).astype(np.float32),
            truncated=False,
            is_own=None if mask.all() else mask,
        )
        return Trajectory(self.prompt_ids, response)


@dataclass
class Episode:
    """All of its trajectories share its reward. Checkpoints store the fields of unfinished groups by name."""

    trajectories: list[Trajectory]  # There are several if an agent has rewritten its history. The last is its end.
    is_finished: bool = True  # Otherwise it has used up the step's tokens, and goes on in the next.
    prompt: Messages | None = None  # This is set where an environment or an agent has made one other than the row's.
    messages: Messages = field(default_factory=list)  # What followed the prompt. A single turn has none.
    turns: int = 0  # The model's, where something answers them.
    calls: int = 0
    call_errors: list[str] = field(default_factory=list)  # One for each call that failed, as in "`add` raised ...".
    cut_results: int = 0  # Those that exceeded rollout.max_reply_tokens.
    rewards: dict[str, float] = field(default_factory=dict)  # What its environment or agent gave it, under that name.
    failure: str | None = None  # Why it is dropped. It completes the sentence "The environment ...".
    stale_token_steps: int = 0  # The sum, over the tokens that it has drawn, of the steps since each was drawn.
    instance: str | None = None  # The name of its environment, in the process that holds it.

    @classmethod
    def new(cls, prompt_ids: np.ndarray) -> "Episode":
        return cls([Trajectory(prompt_ids)], is_finished=False)

    @property
    def last(self) -> Trajectory:
        return self.trajectories[-1]

    @last.setter
    def last(self, trajectory: Trajectory) -> None:
        self.trajectories[-1] = trajectory

    @property
    def own_tokens(self) -> int:
        return sum(int(trajectory.is_own.sum()) for trajectory in self.trajectories)

    @property
    def length(self) -> int:
        """The tokens of its longest response, which is what rollout.max_new_tokens bounds."""
        return max(len(trajectory.response.ids) for trajectory in self.trajectories)
