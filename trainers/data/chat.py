"""Conversations as text, and text as tokens."""

import json
import logging
from collections.abc import Sequence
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


def is_chat(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_message, content))


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("role"), str)):
        return False
    return isinstance(item.get("content"), str) or (item.get("content") is None and bool(item.get("tool_calls")))


class Chat:
    def __init__(self, data: DataConfig, tokenizer: Any) -> None:
        self.tokenizer, self._variables = tokenizer, data.chat_template_kwargs
        self.template = _template(data, tokenizer)  # with none, text is sent as it is
        self._system = data.system_prompt
        for name in (name for name in self._variables if name not in (self.template or PLAIN)):
            log.warning(f"data.chat_template_kwargs.{name} has no effect, since the chat template never reads it.")

    def key(self) -> Any:
        """All that decides the tokens of a conversation."""
        return [tokenizer_key(self.tokenizer), self.template, self._variables, self._system]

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

    def lead(self, row: Row) -> str:
        """The system prompt, before text that gets no template."""
        return f"{system}\n\n" if (system := self._system_for(row)) else ""

    def _system_for(self, row: Row) -> str | None:
        return own if isinstance(own := row.columns.get("system"), str) and own else self._system

    def render(self, messages: Messages, row: Row, **options: bool) -> str:
        if (system := self._system_for(row)) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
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
            # Tokens that the tokenizer adds have the offsets (0, 0), and go with the token before them.
            ends = np.maximum.accumulate([end for _, end in encoded["offset_mapping"]] or [0])
            ids = encoded["input_ids"]
            edges = np.searchsorted(ends, spans, side="right").tolist()
        inside = np.zeros(len(ids), dtype=bool)
        for start, end in edges:
            inside[start:end] = True
        return ids, inside

    def _tokenize(self, text: str, origin: str, is_rendered: bool, **options: bool) -> Any:
        """A template writes its own special tokens; plain text gets the tokenizer's."""
        try:
            return self.tokenizer(text, add_special_tokens=not is_rendered, verbose=False, **options)
        except TypeError:
            raise ConfigError(f"{origin}: the text is not valid Unicode. Correct the row.") from None


def tokenizer_key(tokenizer: Any) -> Any:
    """All that decides the tokens of a text."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    options = [type(tokenizer).__name__, getattr(tokenizer, "split_special_tokens", None)]
    return [rules, options, repr(tokenizer.special_tokens_map)]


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
