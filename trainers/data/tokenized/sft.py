"""Rows as examples for SFT: chats, prompts with completions, questions with answers, and plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.columns import (
    PROMPT_COLUMNS,
    answer_columns,
    check_answer,
    check_columns,
    check_media,
    preference_error,
    quote_columns,
    read_prompt,
)
from trainers.data.chat.messages import (
    Message,
    Messages,
    as_answer,
    as_messages,
    carries_loss,
    is_chat,
    read_messages,
    without_loss,
    without_thinking,
)
from trainers.data.chat.rendering import RenderedChat, render_dialogue, verbatim_prompt
from trainers.data.chat.span_tokenizer import Span
from trainers.data.chat.turns import TurnFinder
from trainers.data.images.image import Images, whole_length
from trainers.data.images.reader import stored_images
from trainers.data.row import Row, is_missing
from trainers.data.sample import Sample


@dataclass(frozen=True)
class SftExample:
    """A tokenized row, and which of its tokens carry loss."""

    ids: np.ndarray  # [tokens]
    is_target: np.ndarray  # [tokens]
    is_cut: bool  # whether the limit on its length took targets away
    is_chat: bool  # whether it went through a template
    has_calls: bool  # whether a tool call carries loss
    images: Images = ()

    def sample(self) -> Sample | None:
        """Return the row as a sample, or None if it has no target."""
        return Sample.of(self.ids, self.is_target, self.images) if self.is_target.any() else None


class RenderedExample(NamedTuple):
    """A row as text that has been checked, and is yet to be tokenized."""

    text: str
    loss_spans: list[Span]
    is_chat: bool
    shared_prefix: int = 0  # the number of characters that other rows are likely to begin with too
    has_calls: bool = False


@dataclass(frozen=True)
class SftEncoder:
    """The `RowEncoder` of examples for SFT."""

    data: DataConfig
    turns: TurnFinder
    max_length: int | None
    closes_last_turn: bool = True  # Where the template does not, the text gets an EOS.

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {
            "is_target": pa.list_(pa.bool_()),
            "targets": pa.int32(),  # their number
            "is_cut": pa.bool_(),
            "is_chat": pa.bool_(),
            "has_calls": pa.bool_(),
        }

    def key(self) -> Any:
        settings = [self.data.prompt_key, self.data.answer_key, self.data.drop_thinking]
        return ["sft", settings, self.max_length, sorted(self.turns.stop_ids), self.turns.chat.key()]

    def encode(self, row: Row, rendered: RenderedExample | None = None) -> dict[str, Any]:
        example = self(row, rendered)
        return vars(example) | {"targets": np.count_nonzero(example.is_target)}

    def decode(self, record: Mapping[str, Any]) -> SftExample:
        fields = {name: record[name] for name in ("ids", "is_target", "is_cut", "is_chat", "has_calls")}
        return SftExample(**fields, images=stored_images(record))

    def __call__(self, row: Row, rendered: RenderedExample | None = None) -> SftExample:
        """Tokenize the row, and cut it to `max_length`."""
        rendered = rendered or self.render(row)
        self.turns.chat.check_images(rendered.text, row)
        ids, is_target = self.turns.chat.tokens.encode(
            rendered.text, row.origin, rendered.loss_spans, self.max_length, rendered.shared_prefix
        )
        if not rendered.is_chat:
            has_eos = rendered.text.endswith(self.turns.stop_tokens)
            ids, is_target = self._add_bos_and_eos(ids, is_target, has_eos)
        is_target[:1] = False  # Nothing predicts the first token.
        all_ids = np.array(ids, dtype=np.int32)
        length = whole_length(all_ids, row.images, self.max_length)
        return SftExample(
            ids=all_ids[:length],
            is_target=is_target[:length],
            is_cut=length is not None and bool(is_target[length:].any()),
            is_chat=rendered.is_chat,
            has_calls=rendered.has_calls,
        )

    def render(self, row: Row) -> RenderedExample:
        """Read the row as a conversation, as plain text, or as a prompt and an answer, whichever its columns make."""
        check_media(row)
        answer_column = self._find_answer_column(row)
        messages = self._read_conversation(row, answer_column)
        if messages:
            return self._render_messages(messages, row)
        if answer_column is None and row.find(["chosen"]) and row.find(["rejected"]):
            raise preference_error(row)

        prompt_column = self.data.prompt_key or row.find(PROMPT_COLUMNS)
        if prompt_column is None:
            return self.render_plain(prompt="", completion=_read_text(row))

        prompt = read_prompt(row, self.data.prompt_key)
        answer = self._read_answer(row, answer_column)
        check_answer(answer, str(answer_column), row)
        check_columns(self.turns.chat, prompt, row, prompt_column)
        return self.render_pair(prompt, answer, row, is_completion=answer_column == "completion")

    def _find_answer_column(self, row: Row) -> str | None:
        for name in answer_columns(self.data):
            if not is_missing(row.columns.get(name)):
                return name
        return None

    def _read_answer(self, row: Row, column: str | None) -> str | Messages:
        answer = as_answer(row.columns[column], row.origin) if column else None
        if answer is not None:
            return answer
        raise ConfigError(
            f"{row.origin} has no text or messages in {quote_columns(answer_columns(self.data))}; its columns "
            f"are {list(row.columns)}. Add it, or name its column with data.answer_key."
        )

    def _read_conversation(self, row: Row, answer_column: str | None) -> Messages | None:
        """Return the messages of a row that has its prompt and its answer in one column, or else None."""
        if answer_column == "chosen":
            return _read_chosen_conversation(row)
        prompt_key = self.data.prompt_key
        may_be_whole = prompt_key is None or (prompt_key == "messages" and answer_column is None)
        if not may_be_whole or row.columns.get("messages") is None:
            return None
        if not is_chat(row.columns["messages"]):
            raise ConfigError(f"{row.origin}: `messages` must be a list of {{role, content}}.")
        messages = read_messages(row.columns["messages"], row.origin)
        check_answer(messages, "messages", row)
        check_columns(self.turns.chat, messages, row, prompt_column=None if answer_column else "messages")
        return messages

    def render_pair(
        self, prompt: str | Messages, answer: str | Messages, row: Row, is_completion: bool
    ) -> RenderedExample:
        chat = self.turns.chat
        verbatim = verbatim_prompt(chat, prompt, row) if isinstance(prompt, str) else None
        if verbatim is not None and isinstance(answer, str):
            return self._render_after_verbatim(verbatim, answer, is_completion)
        if verbatim is not None and chat.template is not None:
            raise ConfigError(
                f"{row.origin}: the prompt has been through the chat template, so give the answer as text."
            )
        history = [without_loss(message) for message in as_messages(prompt, "user")]
        return self._render_messages(history + as_messages(answer, "assistant"), row)

    def _render_after_verbatim(self, prompt: str, answer: str, is_completion: bool) -> RenderedExample:
        """Append the answer to a prompt that needs no template, because there is none or it has been through it."""
        chat = self.turns.chat
        reply = self._clean_reply({"role": "assistant", "content": answer})["content"]
        if chat.template is None:
            # A completion continues its prompt, and an answer starts a line of its own.
            return self.render_plain(prompt, reply if is_completion else f"\n{reply}")
        closing_token = self.turns.closing_token or chat.tokenizer.eos_token or ""
        text = prompt + reply + closing_token
        return RenderedExample(text, loss_spans=[(len(prompt), len(text))], is_chat=True)

    def _render_messages(self, messages: Messages, row: Row) -> RenderedExample:
        messages = [self._clean_reply(message) if message["role"] == "assistant" else message for message in messages]
        rendered = render_dialogue(self.turns.chat, messages, row)
        text, loss_spans = self.turns.assistant_spans(rendered, row.origin)
        if not self.closes_last_turn:
            text = rendered.text
        shared_prefix = min(_preamble_length(rendered), loss_spans[0][0]) if loss_spans and not row.images else 0
        has_calls = any("tool_calls" in message and carries_loss(message) for message in messages)
        return RenderedExample(text, loss_spans, is_chat=True, shared_prefix=shared_prefix, has_calls=has_calls)

    def render_plain(self, prompt: str, completion: str) -> RenderedExample:
        if completion.rstrip().endswith(self.turns.stop_tokens):
            completion = completion.rstrip()
        text = prompt + completion
        return RenderedExample(text, loss_spans=[(len(prompt), len(text))], is_chat=False)

    def _clean_reply(self, message: Message) -> Message:
        """Remove a closing token that the reply spells out, since its turn gets one, and its thinking if so set."""
        content = message["content"].rstrip()
        for token in (self.turns.closing_token, *self.turns.stop_tokens):
            if token and content.endswith(token):
                content = content.removesuffix(token)
                message = message | {"content": content}
        return without_thinking(message) if self.data.drop_thinking else message

    def _add_bos_and_eos(self, ids: list[int], is_target: np.ndarray, has_eos: bool) -> tuple[list[int], np.ndarray]:
        """Give plain text the BOS and the EOS that it lacks. The EOS is a target."""
        tokens = self.turns.chat.tokens
        prefix = tokens.missing_bos(ids)
        suffix = [] if has_eos else tokens.ending
        is_target = np.concatenate([np.zeros(len(prefix), bool), is_target, np.ones(len(suffix), bool)])
        return prefix + ids + suffix, is_target


def _read_chosen_conversation(row: Row) -> Messages | None:
    """Return the messages of `chosen` if they repeat the prompt, as in most sets of preferences."""
    if not is_chat(row.columns["chosen"]):
        return None
    *history, reply = read_messages(row.columns["chosen"], row.origin)
    if not history or history[0]["role"] == "assistant":
        return None
    return [without_loss(message) for message in history] + [reply]


def _read_text(row: Row) -> str:
    text = row.columns.get("text")
    if not isinstance(text, str):
        blank = [name for name in ("messages", *PROMPT_COLUMNS, "instruction", "text") if name in row.columns]
        if blank:
            raise ConfigError(f"{row.origin} has no text in {quote_columns(blank)}. Correct the row, or remove it.")
        raise ConfigError(
            f"{row.origin} has none of `messages`, `prompt`, `question` or `text`; its columns are "
            f"{list(row.columns)}. Rename them, or set data.prompt_key and data.answer_key."
        )
    return text


def _preamble_length(rendered: RenderedChat) -> int:
    """Return the length of the template's opening and the system prompt, which are the same in many rows."""
    for segment in rendered.segments:
        if rendered.messages[segment.message]["role"] != "system":
            return segment.start
    return 0
