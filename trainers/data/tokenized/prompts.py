"""Rows as prompts: found in the row, put through the chat template, tokenized, and checked to fit."""

import json
import logging
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.data.chat.columns import check_columns, check_media
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import Messages, as_messages, is_chat, read_messages
from trainers.data.chat.rendering import as_it_is, render_prompt
from trainers.data.row import Row
from trainers.data.tokenized.mixture import Mixture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  # before any template
    ids: np.ndarray
    row: Row

    @property
    def question(self) -> str:
        return self.content if isinstance(self.content, str) else self.content[-1].get("content") or ""


@dataclass(frozen=True)
class PromptEncoder:
    """The encoding of a table of prompts."""

    prompt_key: str | None
    chat: ChatFormatter
    has_reader: bool = False  # whether the user's reward or environment gets each row's columns

    fields = {"columns": pa.string(), "has_messages": pa.bool_(), "is_begun": pa.bool_(), "signature": pa.uint32()}  # noqa: RUF012

    def key(self) -> Any:
        return ["prompts", self.prompt_key, self.chat.data.answer_key, self.has_reader, self.chat.key()]

    def draft(self, row: Row) -> tuple[Row, str | Messages, str]:
        """Return the row with its prompt as a column, that prompt, and its text for the model."""
        check_media(row)
        key = row.find(["prompt", "question"])
        row = self._without_reply(row)
        content = prompt_of(row, self.prompt_key)
        check_columns(self.chat, content, row, key, self.has_reader)
        text = as_it_is(self.chat, content, row) if isinstance(content, str) else None
        if text is None:
            text = render_prompt(self.chat, as_messages(content, "user"), row)
        return row, content, text

    def encode(self, row: Row, draft: tuple[Row, str | Messages, str] | None = None) -> dict[str, Any]:
        row, content, text = draft or self.draft(row)
        is_begun = not isinstance(content, str) and content[-1]["role"] == "assistant"
        ids, _ = self.chat.tokens.encode(text, row.origin)
        if isinstance(content, str) and self.chat.template is None:
            ids = self.chat.tokens.missing_start(ids) + ids  # and no EOS, which some tokenizers would add
        if not ids:
            raise ConfigError(f"{row.origin}: the prompt has no tokens. Check the row and model.tokenizer.")
        # Rows of one form have the same columns, of the same types, and blank or not. A reward checks one of each.
        kinds = [
            (name, type(v).__name__, v != v or (isinstance(v, str) and not v.strip()))
            for name, v in row.columns.items()
        ]
        flags = {
            "signature": zlib.crc32(ascii(kinds).encode()),
            "has_messages": not isinstance(content, str),
            "is_begun": is_begun,
        }
        return {"ids": np.array(ids, dtype=np.int32), "columns": json.dumps(row.columns, default=str), **flags}

    def _without_reply(self, row: Row) -> Row:
        """A whole conversation is a prompt up to the assistant's last turn, which is then its answer."""
        messages = row.columns.get("messages")
        if self.prompt_key or row.find(["prompt", "question"]) or not is_chat(messages):
            return row
        assert messages
        messages = read_messages(messages, row.origin)
        if len(messages) == 1 or messages[-1]["role"] != "assistant":
            return Row(row.columns | {"prompt": messages}, row.origin)
        answer = {"answer": messages[-1]["content"] or None} if self.chat.data.answer_key == "answer" else {}
        return Row(answer | row.columns | {"prompt": messages[:-1]}, row.origin)

    def decode(self, record: dict[str, Any]) -> Prompt:
        row = Row(json.loads(record["columns"]), record["origin"])
        return Prompt(prompt_of(row, self.prompt_key), record["ids"], row)


def prompt_of(row: Row, prompt_key: str | None) -> str | Messages:
    keys = [prompt_key] if prompt_key else ["prompt", "question"]
    key = row.find(keys)
    if key is None:
        raise ConfigError(
            f"{row.origin} has no {' or '.join(f'`{key}`' for key in keys)}; its columns are "
            f"{list(row.columns)}. Add it, or name the prompt's column with data.prompt_key."
        )
    content = row.columns[key]
    if not ((isinstance(content, str) and content.strip()) or is_chat(content)):
        raise ConfigError(f"{row.origin}: `{key}` must be some text, or messages: {{role, content}}, each with text.")
    return content if isinstance(content, str) else read_messages(content, row.origin)


def check_prompts(prompts: Mixture[Prompt], new_tokens: int, context: int | None, max_length: int | None) -> None:
    """Refuse prompts that the model cannot read or answer in full. None is ever cut or dropped."""
    lengths = prompts.column("length")
    worst = f"The longest ({prompts.origin(lengths.argmax())}) has {lengths.max()} tokens."
    if max_length and (over := (lengths > max_length).sum()):
        raise ConfigError(
            f"{over} of {len(prompts)} prompts exceed data.max_length={max_length}. {worst} Raise it, or shorten them."
        )
    if context and (over := (lengths > context - new_tokens).sum()):
        room = context - int(lengths.max())
        lower = f"Set rollout.max_new_tokens={room} or less, or shorten" if room > 0 else "Shorten or remove"
        raise ConfigError(
            f"{over} of {len(prompts)} prompts do not fit the model's context of {context} tokens with "
            f"rollout.max_new_tokens={new_tokens}. {worst} {lower} those prompts."
        )
    if (begun := prompts.column("is_begun")).any():
        log.warning(
            f"{begun.sum()} of {len(prompts)} prompts end with an assistant's turn, which responses will continue. "
            f"If that is the answer, take it out. The first is {prompts.origin(begun.argmax())}."
        )
