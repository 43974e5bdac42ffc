"""Rows as prompts for RL: found in the row, put through the chat template, tokenized, and checked to fit."""

import functools
import json
import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.data.chat.columns import PROMPT_COLUMNS, check_columns, check_media, read_prompt
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import Messages, as_messages, is_chat, read_messages
from trainers.data.chat.rendering import render_prompt, verbatim_prompt
from trainers.data.chat.toolbox import Toolbox
from trainers.data.images.image import Images
from trainers.data.images.reader import stored_images
from trainers.data.row import Row
from trainers.data.tokenized.mixture import Mixture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, with the row that rewards and environments get."""

    content: str | Messages  # before any template
    ids: np.ndarray  # [tokens]
    row: Row
    images: Images = ()

    @property
    def question(self) -> str:
        """The prompt's text, or that of its last message."""
        if isinstance(self.content, str):
            return self.content
        return self.content[-1].get("content") or ""


class _StoredPrompt(Prompt):
    """A prompt in the cache. Every rank has all of a batch's, and reads only those that it samples or trains on."""

    def __init__(self, record: Mapping[str, Any], read_content: Callable[[Row], str | Messages]) -> None:
        self._record = record
        self._read_content = read_content

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return self._record["ids"]

    @functools.cached_property
    def row(self) -> Row:
        return Row(json.loads(self._record["columns"]), self._record["origin"], images=self.images)

    @functools.cached_property
    def images(self) -> Images:
        return stored_images(self._record)

    @functools.cached_property
    def content(self) -> str | Messages:
        return self._read_content(self.row)


class RenderedPrompt(NamedTuple):
    """A prompt that has been checked, and is yet to be tokenized."""

    row: Row  # with the prompt in a column of its own
    content: str | Messages  # before any template
    text: str  # as the model gets it


@dataclass(frozen=True)
class PromptEncoder:
    """The `RowEncoder` of prompts."""

    prompt_key: str | None
    chat: ChatFormatter
    has_reader: bool = False  # whether the user's reward or environment reads each row's columns
    toolbox: Toolbox | None = None
    for_agent: bool = False  # An agent makes its prompts from the row. Ours is only shown.

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {
            "columns": pa.string(),  # the row, as JSON
            "signature": pa.uint32(),
            "has_messages": pa.bool_(),
            "ends_with_assistant": pa.bool_(),
        }

    def key(self) -> Any:
        key = ["prompts", self.prompt_key, self.chat.data.answer_key, self.has_reader, self.chat.key()]
        if self.toolbox or self.for_agent:
            key.append(repr(self.toolbox))
        return key

    def render(self, row: Row) -> RenderedPrompt:
        check_media(row)
        prompt_column = row.find(PROMPT_COLUMNS)
        if not self.prompt_key and prompt_column is None:
            row = self._split_conversation(row)
        content = self._read_content(row)
        if content and not self.for_agent:
            check_columns(self.chat, content, row, prompt_column, self.has_reader)
        shown = self.toolbox.shown_in(row) if self.toolbox else row
        text = verbatim_prompt(self.chat, content, shown) if isinstance(content, str) and content else None
        if text is None:
            text = render_prompt(self.chat, as_messages(content, "user"), shown)
        return RenderedPrompt(row, content, text)

    def encode(self, row: Row, rendered: RenderedPrompt | None = None) -> dict[str, Any]:
        row, content, text = rendered or self.render(row)
        self.chat.check_images(text, row)
        ids, _ = self.chat.tokens.encode(text, row.origin)
        if isinstance(content, str) and self.chat.template is None:
            ids = self.chat.tokens.missing_bos(ids) + ids  # It gets no EOS, which some tokenizers would add.
        if not ids:
            raise ConfigError(f"{row.origin}: the prompt has no tokens. Check the row and model.tokenizer.")
        return {
            "ids": np.array(ids, dtype=np.int32),
            "columns": json.dumps(row.columns, default=str),
            "signature": _signature(row),
            "has_messages": not isinstance(content, str),
            "ends_with_assistant": not isinstance(content, str) and content[-1]["role"] == "assistant",
        }

    def decode(self, record: Mapping[str, Any]) -> Prompt:
        return _StoredPrompt(record, self._read_content)

    def _read_content(self, row: Row) -> str | Messages:
        """Return the row's prompt. It may be empty where an environment or an agent makes one."""
        may_be_made = self.for_agent or bool(self.toolbox and self.toolbox.environments)
        if may_be_made and not self.prompt_key and not row.columns.get(row.find(PROMPT_COLUMNS) or ""):
            return ""
        return read_prompt(row, self.prompt_key)

    def _split_conversation(self, row: Row) -> Row:
        """Return the row with its `messages` as a `prompt`, and the assistant's last turn as its `answer`."""
        if not is_chat(row.columns.get("messages")):
            return row
        messages = read_messages(row.columns["messages"], row.origin)
        if len(messages) == 1 or messages[-1]["role"] != "assistant":
            return replace(row, columns=row.columns | {"prompt": messages})

        columns = row.columns | {"prompt": messages[:-1]}
        if self.chat.data.answer_key == "answer":
            columns = {"answer": messages[-1]["content"] or None} | columns  # The row's own answer wins.
        return replace(row, columns=columns)


def without_overlong(prompts: Mixture[Prompt], key: str, limit: int, of_limit: str) -> Mixture[Prompt]:
    """Return the prompts of up to `limit` tokens, and say how many are left out. `of_limit` says what sets that."""
    is_overlong = prompts.column("length") > limit
    if not is_overlong.any():
        return prompts
    kept = prompts.where(~is_overlong, f"data.drop_overlong, at {limit} tokens ({of_limit}),")
    log.warning(
        f"{is_overlong.sum():,} of {len(prompts):,} prompts of {key} are left out, since they have over {limit} tokens "
        f"({of_limit}). The first is {prompts.origin(is_overlong.argmax())}."
    )
    return kept


def check_prompts(prompts: Mixture[Prompt], new_tokens: int, context: int | None, max_length: int | None) -> None:
    """Refuse prompts that the model cannot read or answer in full. None is ever cut."""
    lengths = prompts.column("length")
    longest = int(lengths.max())
    about_longest = f"The longest ({prompts.origin(lengths.argmax())}) has {longest} tokens."

    if max_length and longest > max_length:
        raise ConfigError(
            f"{(lengths > max_length).sum()} of {len(prompts)} prompts exceed data.max_length={max_length}. "
            f"{about_longest} Raise it, shorten them, or leave them out with data.drop_overlong=true."
        )

    if context and longest + new_tokens > context:
        too_long = lengths > context - new_tokens
        room = context - longest
        fix = f"Set rollout.max_new_tokens={room} or less, or shorten" if room > 0 else "Shorten or remove"
        raise ConfigError(
            f"{too_long.sum()} of {len(prompts)} prompts do not fit the model's context of {context} tokens with "
            f"rollout.max_new_tokens={new_tokens}. {about_longest} {fix} those prompts. "
            "data.drop_overlong=true leaves them out."
        )

    continued = prompts.column("ends_with_assistant")
    if continued.any():
        log.warning(
            f"{continued.sum()} of {len(prompts)} prompts end with an assistant's turn, which responses will continue. "
            f"If that is the answer, take it out. The first is {prompts.origin(continued.argmax())}."
        )


def _signature(row: Row) -> int:
    """Return a hash of the names and types of the row's columns, and of which are blank.

    Before a run begins, its reward is tried on one row of each signature.
    """
    columns = []
    for name, value in row.columns.items():
        is_nan = value != value
        is_blank = is_nan or (isinstance(value, str) and not value.strip())
        columns.append((name, type(value).__name__, is_blank))
    return zlib.crc32(ascii(columns).encode())
