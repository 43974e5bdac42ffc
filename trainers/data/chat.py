"""Conversations as text, and where the assistant speaks in it. No template needs generation tags."""

import functools
import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import DataConfig
from trainers.data.sources import Row
from trainers.data.tree import common_length

log = logging.getLogger(__name__)

Messages = list[dict[str, Any]]

# For messages to a base model, which has no template of its own.
PLAIN = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_MARK = "\ue000"  # of private use, so no template treats it specially


def is_chat(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_message, content))


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("role"), str)):
        return False
    return isinstance(item.get("content"), str) or (item.get("content") is None and bool(item.get("tool_calls")))


class Chat:
    def __init__(self, data: DataConfig, tokenizer: Any, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer, self._stop_ids, self._variables = tokenizer, stop_ids, data.chat_template_kwargs
        self.template = _template(data, tokenizer)  # with none, text is sent as it is

    def adopt(self, has_messages: bool) -> None:
        """Leave the template in use on the tokenizer, which is exported with the model."""
        if self.template is None and has_messages:
            log.warning(
                "There is no chat template, so turns are written `User: ...`. Set data.chat_template for another form."
            )
            self.tokenizer.chat_template = PLAIN
        elif self.template and not (
            self.tokenizer.chat_template and self.template == self.tokenizer.get_chat_template()
        ):
            self.tokenizer.chat_template = self.template

    def render(self, messages: Messages, row: Row, **options: bool) -> str:
        try:
            tools = row.columns.get("tools") or None
            settings = {"tools": json.loads(tools) if isinstance(tools, str) else tools, **self._variables, **options}
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.template or PLAIN, tokenize=False, **settings
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The chat template fails on {row.origin} ({brief(error)}). Correct the row or data.chat_template."
            ) from None

    def encode(self, text: str, origin: str, is_rendered: bool) -> list[int]:
        return self._tokenize(text, origin, is_rendered)["input_ids"]

    def encode_spans(
        self, text: str, spans: Sequence[tuple[int, int]], origin: str, is_rendered: bool
    ) -> tuple[list[int], np.ndarray]:
        """The text's ids, and which of them reach into one of the spans of its characters."""
        if not self.tokenizer.is_fast:  # it knows no offsets, so count the tokens that a prefix has in common
            ids = self.encode(text, origin, is_rendered)
            edges = [
                [common_length(np.array(ids), np.array(self.encode(text[:edge], origin, is_rendered))) for edge in span]
                for span in spans
            ]
        else:
            encoded = self._tokenize(text, origin, is_rendered, return_offsets_mapping=True)
            # Added tokens have the offsets (0, 0), and so take the place of the token before them.
            ids, ends = (
                encoded["input_ids"],
                np.maximum.accumulate([end for _, end in encoded["offset_mapping"]] or [0]),
            )
            edges = np.searchsorted(ends, spans, side="right").tolist()
        inside = np.zeros(len(ids), dtype=bool)
        for start, end in edges:
            inside[start:end] = True
        return ids, inside

    def assistant_spans(self, messages: Messages, first: int, row: Row) -> tuple[str, list[tuple[int, int]]]:
        """The whole conversation, and each assistant's turn from message `first` on, with its closing token."""
        text, spans = self.render(messages, row), []
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            start, end = self._locate(messages, index, text, row)
            # Tool calls stand between the content and the closing token, and may hold special tokens of their own.
            has_calls = messages[index].get("tool_calls")
            if closer := self._stops.search(text, end) if has_calls else self._special.match(text, end):
                end = closer.end()
            elif index == len(messages) - 1:  # the template closes no turn, and the model must still learn to stop
                text = text[:end] + (self.tokenizer.eos_token or "")
                end = len(text)
            spans.append((start, end))
        return text, spans

    def _tokenize(self, text: str, origin: str, is_rendered: bool, **options: bool) -> Any:
        """A template writes its own special tokens; plain text gets the tokenizer's."""
        try:
            return self.tokenizer(text, add_special_tokens=not is_rendered, verbose=False, **options)
        except TypeError:
            raise ConfigError(f"{origin}: the text is not valid Unicode. Correct the row.") from None

    def _locate(self, messages: Messages, index: int, text: str, row: Row) -> tuple[int, int]:
        """Where a turn starts and its content ends.

        Rendering turn by turn is not enough: a template may drop earlier thinking, or move the system prompt.
        So the turn's content is replaced by a mark, and the text is compared with what stands around that.
        """
        marked = [*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]]
        before, mark, after = self.render(marked, row).partition(_MARK)
        prompt = self.render(messages[:index], row, add_generation_prompt=True) if index else None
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
        after = self.render(turns, Row({}, "a question and its answer")).partition(_MARK)[2]
        return found[1] if (found := self._special.match(after)) else None

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        return _any_of(self.tokenizer.get_added_vocab())

    @functools.cached_property
    def _stops(self) -> re.Pattern[str]:
        return _any_of([self.closing_token, *self.tokenizer.convert_ids_to_tokens(sorted(self._stop_ids))])


def _any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token and token.strip()), key=len, reverse=True)
    return re.compile(rf"\s*({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _template(data: DataConfig, tokenizer: Any) -> str | None:
    chosen = data.chat_template
    if chosen is None:
        return tokenizer.get_chat_template() if tokenizer.chat_template else None
    if chosen.lower() in ("none", "false"):
        return None
    if "{{" in chosen or "{%" in chosen:
        return chosen
    try:
        return Path(chosen).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"Cannot read data.chat_template={chosen}: {error.strerror}. Give a Jinja file, Jinja text or `none`."
        ) from None
