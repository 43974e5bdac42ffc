"""Where the assistant speaks in a rendered conversation. No template needs generation tags."""

import functools
import re
from collections.abc import Collection, Iterable

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat import Chat, Messages
from trainers.data.sources import Row
from trainers.data.tree import common_length

_MARK = "\ue000"  # of private use, so no template treats it specially


class Turns:
    def __init__(self, chat: Chat, stop_ids: Collection[int]) -> None:
        self.chat, self.stop_ids = chat, stop_ids

    def assistant_spans(self, messages: Messages, first: int, row: Row) -> tuple[str, list[tuple[int, int]]]:
        """The whole conversation, and each assistant's turn from message `first` on, with its closing token."""
        text, spans = self.chat.render(messages, row), []
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            start, end = self._locate(messages, index, text, row)
            # Tool calls stand between the content and the closing token, and may hold special tokens of their own.
            has_calls = messages[index].get("tool_calls")
            if closer := self._stops.search(text, end) if has_calls else self._special.match(text, end):
                end = closer.end()
            elif index == len(messages) - 1:  # the template closes no turn, and the model must still learn to stop
                text = text[:end] + (self.chat.tokenizer.eos_token or "")
                end = len(text)
            spans.append((start, end))
        return text, spans

    def _locate(self, messages: Messages, index: int, text: str, row: Row) -> tuple[int, int]:
        """Where a turn starts and its content ends.

        Rendering turn by turn is not enough: a template may drop earlier thinking, or move the system prompt.
        So the turn's content is replaced by a mark, and the text is compared with what stands around that.
        """
        marked = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        before, mark, after = self.chat.render(marked, row).partition(_MARK)
        prompt = self.chat.render(messages[:index], row, add_generation_prompt=True) if index else None
        if prompt and text.startswith(prompt) and (mark or messages[index].get("tool_calls")):
            start = len(prompt)
        elif mark:
            start = common_length(np.array(list(before)), np.array(list(text)))
        else:
            raise ConfigError(
                f"{row.origin}: the chat template does not show message {index + 1}. Check data.chat_template."
            )
        return start, max(start, len(text) - len(after)) if mark and text.endswith(after) else start

    @functools.cached_property
    def closing_token(self) -> str | None:
        """The special token that the template puts after an assistant's words."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.chat.render(turns, Row({}, "a question and its answer")).partition(_MARK)[2]
        return found[1] if (found := self._special.match(after)) else None

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        return _any_of(self.chat.tokenizer.get_added_vocab())

    @functools.cached_property
    def _stops(self) -> re.Pattern[str]:
        return _any_of([self.closing_token, *self.chat.tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))])


def _any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token and token.strip()), key=len, reverse=True)
    return re.compile(rf"\s*({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
