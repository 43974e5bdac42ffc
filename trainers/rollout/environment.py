"""rollout.environment: a function that answers each of the model's turns, as a tool or a retriever does."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.schema import RolloutConfig
from trainers.config.targets import load_target
from trainers.data.chat import Chat
from trainers.data.sources import Row

_SAID, _REPLY = "\ue000", "\ue001"  # of private use, so no template treats them specially


class Environment:
    def __init__(self, settings: RolloutConfig, chat: Chat) -> None:
        self._settings, self._tokenizer = settings, chat.tokenizer
        self._function = load_target("rollout.environment", str(settings.environment))
        parameters = inspect.signature(self._function).parameters
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not parameters:
            raise ConfigError(f"rollout.environment={settings.environment} must be f(turns, **columns).")
        self._first, *self._named = list(parameters)
        self._before, self._after = (self._encode(text) for text in _frame(chat))

    def for_row(self, row: Row) -> Callable[[Sequence[list[int]]], list[int]]:
        return functools.partial(self._reply, row)

    def _reply(self, row: Row, turns: Sequence[list[int]]) -> list[int]:
        """The ids that follow the model's turns so far, each of which ends with its stop token. None end it."""
        if len(turns) >= self._settings.max_turns:
            return []
        texts = [self._tokenizer.decode(turn[:-1], skip_special_tokens=True) for turn in turns]
        columns = {k: v for k, v in row.columns.items() if k != self._first and (self._takes_all or k in self._named)}
        try:
            reply = self._function(texts, **columns)
            if not isinstance(reply, str | None):
                raise TypeError(f"it returned {reply!r:.60}, and not text or None")
        except Exception as error:  # the user's code can raise anything
            raise RunError(f"rollout.environment fails on {row.origin} ({brief(error)}). Mend it.") from error
        if reply is None:
            return []
        # A retrieved page must not be able to close its turn, or open another.
        ids = self._encode(reply, split_special_tokens=True)[: self._settings.max_reply_tokens]
        has_closed = self._before[:1] == turns[-1][-1:]
        return [*self._before[has_closed:], *ids, *self._after]

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def _frame(chat: Chat) -> tuple[str, str]:
    """What the template writes between the assistant's words and a user's reply, and from there to the next turn."""
    turns = [{"role": role, "content": text} for role, text in (("user", "?"), ("assistant", _SAID), ("user", _REPLY))]
    text = chat.render(turns, Row({}, "a conversation of three turns"), add_generation_prompt=True)
    before, mark, after = text.partition(_SAID)[2].partition(_REPLY)
    if not mark:
        raise ConfigError("The chat template does not show a second turn of the user's. Check data.chat_template.")
    return before, after
