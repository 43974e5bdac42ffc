"""The events of a run, as each console, file and logger gets them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainers.data.chat.tool_calls import function_of

Metrics = dict[str, float]


class Speech(NamedTuple):
    """One part of a conversation."""

    role: str  # A message's, or "call".
    speaker: str  # The role, or the tool's name.
    text: str


@dataclass(frozen=True)
class Example:
    """A sampled response as text, for people to read."""

    prompt: str
    response: str
    score: float | None  # None in a run that has no reward.
    conversation: Sequence[Speech] = ()  # The response's parts, if it has several turns.
    pictures: Sequence[str] = ()  # Small copies of the prompt's images, as data: URLs.

    @classmethod
    def of_messages(cls, prompt: str, messages: Sequence[Mapping[str, Any]], score: float | None) -> "Example":
        parts = []
        for message in messages:
            role = message["role"]
            thinking = message.get("reasoning_content") or message.get("thinking")
            if thinking:
                parts.append(Speech(role, "thinking", str(thinking)))
            if message["content"] or not message.get("tool_calls"):
                parts.append(Speech(role, message.get("name") or role, message["content"]))
            parts += [Speech("call", "call", _as_code(function_of(call))) for call in message.get("tool_calls", ())]
        return cls(prompt, "\n".join(f"{part.speaker}: {part.text}" for part in parts), score, parts)


def shorten(text: str, limit: int) -> str:
    """Return the text, or its two ends if it has more characters than `limit`."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [...] {text[-half:]}"


def _as_code(function: Mapping[str, Any]) -> str:
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{function['name']}({arguments})"


class Sink:
    """Receives a run's events, on the first rank only. A subclass overrides those that it has a use for."""

    def progress(self, what: str, done: int, total: int) -> None:
        """Report progress within a step or an evaluation. This may be called for every token."""

    def length(self, steps: int) -> None:
        """Report the run's number of steps. It shrinks where dynamic sampling uses up the epochs."""

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        """Report a few of the step's responses, if it has any. They come before its metrics."""

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        """Report a finished step. Step 0 is the evaluation before training."""

    def close(self, status: str) -> None:
        """Report the end of the run. `status` is "finished", "stopped", "interrupted" or "failed"."""
