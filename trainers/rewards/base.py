"""What a reward is given, and what it returns."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from trainers.user_code.base import quoted, score_of

Rows = Sequence[tuple[str, dict[str, Any]]]  # Each row's origin and columns.


@dataclass(frozen=True)
class Conversation:
    """An episode of several turns. An environment or an agent may have given it a prompt of its own."""

    prompt: str | list[dict[str, Any]]
    rendered: str  # The prompt as the model has read it.
    messages: list[dict[str, Any]]  # Those after the prompt, in TRL's form.


@dataclass(frozen=True)
class RewardInput:
    """A prompt and its responses, in each of the forms that some reward reads."""

    prompt: str | list[dict[str, Any]]  # As the row has it.
    texts: list[str]  # With an environment's replies, and without padding and the tokens that end a turn.
    ids: list[list[int]]
    columns: dict[str, Any]
    rendered: str  # The prompt as the model has read it.
    raw_texts: list[str]  # The responses with every token.
    turns: list[list[str]]  # The model's own words in each response, which is all that built-in rewards read.
    steps: tuple[int, int] = (0, 0)  # The steps taken so far, and those of the whole run.
    conversations: list[Conversation] = field(default_factory=list)  # One for each response, if they have turns.
    has_tools: bool = False  # Then TRL's `completions` are the conversations' messages.
    environments: list[Any] = field(default_factory=list)  # Each response's instance, or on the rank its name.

    @property
    def prompts(self) -> list[str | list[dict[str, Any]]]:
        """Each response's prompt."""
        return [conversation.prompt for conversation in self.conversations] or [self.prompt] * len(self.texts)

    @property
    def rendered_prompts(self) -> list[str]:
        return [conversation.rendered for conversation in self.conversations] or [self.rendered] * len(self.texts)

    def split(self, takes_one_response: bool) -> list["RewardInput"]:
        """Return the input of each call that a reward needs for these responses."""
        return [self.only(index) for index in range(len(self.texts))] if takes_one_response else [self]

    def only(self, index: int) -> "RewardInput":
        """Return the input for one of the responses."""
        return replace(
            self,
            texts=[self.texts[index]],
            ids=[self.ids[index]],
            raw_texts=[self.raw_texts[index]],
            turns=[self.turns[index]],
            conversations=self.conversations[index : index + 1],
            environments=self.environments[index : index + 1],
        )


@dataclass(frozen=True)
class Grade:
    """What became of one response. With neither a score nor a failure, the reward does not apply to it."""

    score: float = math.nan
    failure: str | None = None  # It completes the sentence "The reward ...".
    parts: dict[str, float] = field(default_factory=dict)  # Named numbers, whose means are logged.
    extras: dict[str, Any] = field(default_factory=dict)  # From TRL's `log_extra`, for the dump.
    failed_parts: tuple[str, ...] = ()  # The parts of a mix that have failed.
    is_dropped: bool = False  # The failure is the environment's, and the reward was not asked.

    @property
    def has_score(self) -> bool:
        return not math.isnan(self.score)

    @classmethod
    def of(cls, value: Any, parts: dict[str, float] | None = None) -> "Grade":
        """Read what a user's function or server has returned for a response."""
        try:
            score = score_of(value)
        except TypeError:
            return cls(failure=f"returned {quoted(value)}")
        return cls(math.nan if score is None else score, parts=parts or {})


def grades_of(values: Any, count: int) -> list[Grade]:
    """Read what a user's function or server has returned for a prompt's responses."""
    # These have a length too, but no order, or items that only look like scores.
    if not isinstance(values, Set | Mapping | str | bytes | bytearray | memoryview):
        with contextlib.suppress(TypeError):
            if len(values) == count:
                return [Grade.of(value) for value in values]
    failure = f"returned {quoted(values)} and not a list of {count} numbers"
    return [Grade(failure=failure) for _ in range(count)]


# It waits for a prompt's grades. Meanwhile it calls its argument often, which may raise to give up.
Pending = Callable[[Callable[[], None]], list[Grade]]


class Scorer(Protocol):
    """A rank's handle on a reward, wherever that runs."""

    uses_device: bool
    gives_verdicts: bool  # Whether scores of only 0 and 1 mean wrong and right.

    def submit(self, inputs: RewardInput) -> Pending:
        """Start to score, unless that needs the device, which the sampler still has."""

    def close(self) -> None: ...
