"""rollout.environment: a function that answers each of the model's turns, as a tool or a retriever does."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.row import Row
from trainers.distributed.peers import Stop
from trainers.rollout.agents.environment_function import EnvironmentFunction
from trainers.rollout.base import Response, Turns
from trainers.rollout.transcript import Transcript, own_turns
from trainers.user_code.base import Outcome
from trainers.user_code.caller import Caller, Limits, wait_for

# Characters of private use, which no template treats specially.
_TURN_PLACEHOLDER = "\ue000"
_REPLY_PLACEHOLDER = "\ue001"


class Environment:
    """Calls the user's function in a process of its own, and writes its replies as a user's turns."""

    def __init__(
        self, config: Config, chat: ChatFormatter, transcript: Transcript, on_progress: Callable[[], None]
    ) -> None:
        """`on_progress` is called while a call lasts, and raises Stop if the run is to end."""
        self.max_turns = config.rollout.max_turns
        self._max_reply_tokens = config.rollout.max_reply_tokens
        self._tokenizer = chat.tokenizer
        self._transcript = transcript
        self._on_progress = on_progress
        prefix, suffix = _text_around_reply(chat)
        self._prefix_ids = self._encode(prefix)
        self._suffix_ids = self._encode(suffix)

        limits = Limits(
            timeout=config.rollout.tool_timeout_seconds,
            timeout_key="rollout.tool_timeout_seconds",
            start_timeout=config.hw.timeout_minutes * 60,
        )
        build = functools.partial(EnvironmentFunction, str(config.rollout.environment))
        self._caller = Caller("rollout.environment", build, limits)
        self._subjects = itertools.count()

    def episodes(self, row: Row) -> "Episodes":
        """Return what answers the responses to one prompt."""
        return Episodes(self, row, next(self._subjects))

    def ask(self, row: Row, subject: int, turns: Turns) -> Outcome:
        """Return the ids of the reply, or the failure. With no ids, the response is over."""
        texts = [self._transcript.turn(turn) for turn in turns]
        try:
            self._on_progress()
            outcome = wait_for(self._caller.submit((texts, row.columns), subject), self._on_progress)
        except Stop:
            return Outcome()  # The sampler hears of it next, at a point where ranks that sample as one can agree.
        if outcome.value is None:
            return outcome
        # A retrieved page must not be able to close its turn, or open another.
        ids = self._encode(outcome.value, split_special_tokens=True)[: self._max_reply_tokens]
        prefix_ids = self._prefix_ids
        if prefix_ids[:1] == turns[-1][-1:]:  # The model has already closed its turn as the template would.
            prefix_ids = prefix_ids[1:]
        return Outcome(prefix_ids + ids + self._suffix_ids)

    def close(self) -> None:
        self._caller.close()

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


class Episodes:
    """The responses to one prompt. To a sampler, a call that fails just ends its response."""

    def __init__(self, environment: Environment, row: Row, subject: int) -> None:
        self._environment = environment
        self._row = row
        self._subject = subject
        # Each call's failure or None, by the turns that led to it.
        self._calls: dict[tuple[int, ...], str | None] = {}

    def reply(self, turns: Turns) -> list[int]:
        """Serve as the `reply` of the prompt's `Request`."""
        if len(turns) >= self._environment.max_turns:
            return []
        outcome = self._environment.ask(self._row, self._subject, turns)
        key = _flatten(turns)
        self._calls[key] = self._calls.get(key) or outcome.failure
        return outcome.value or []

    def failure(self, response: Response) -> str | None:
        """Return the failure of the call that has ended the response, if one has."""
        return self._calls.get(_flatten(own_turns(response)))

    def calls(self, response: Response) -> int:
        """Count a response's calls. One that is shared counts for each, so that the layout makes no difference."""
        turns = own_turns(response)
        was_called_after_last = _flatten(turns) in self._calls
        return len(turns) if was_called_after_last else len(turns) - 1


def _flatten(turns: Turns) -> tuple[int, ...]:
    return tuple(itertools.chain.from_iterable(turns))


def _text_around_reply(chat: ChatFormatter) -> tuple[str, str]:
    """Return what the template writes between the model's words and a reply, and from there to its next turn."""
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": _TURN_PLACEHOLDER},
        {"role": "user", "content": _REPLY_PLACEHOLDER},
    ]
    text = chat.render(messages, Row({}, "a conversation of three turns"), add_generation_prompt=True)
    _, _, after_turn = text.partition(_TURN_PLACEHOLDER)
    prefix, placeholder, suffix = after_turn.partition(_REPLY_PLACEHOLDER)
    if not placeholder:
        raise ConfigError("The chat template does not show a second turn of the user's. Check data.chat_template.")
    return prefix, suffix
