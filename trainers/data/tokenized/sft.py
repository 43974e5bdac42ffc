"""Rows as samples to imitate: chats, prompts with completions, questions with answers, and plain text."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.columns import check_answer, check_columns, check_media, preference_error
from trainers.data.chat.messages import (
    Message,
    Messages,
    as_messages,
    carries_loss,
    is_chat,
    is_gap,
    read_messages,
    without_loss,
    without_thinking,
)
from trainers.data.chat.rendering import as_it_is, render_dialogue
from trainers.data.chat.span_tokenizer import Span
from trainers.data.chat.turns import TurnFinder
from trainers.data.row import Row
from trainers.data.sample import Sample
from trainers.data.tokenized.prompts import prompt_of

_FLAGS = ("is_cut", "is_chat", "has_calls")


@dataclass(frozen=True)
class SftExample:
    ids: np.ndarray
    is_target: np.ndarray
    is_cut: bool
    is_chat: bool  # whether it went through a template
    has_calls: bool

    def sample(self) -> Sample | None:
        """From its first target to its last, if it has any."""
        targets = np.flatnonzero(self.is_target)
        if not len(targets):
            return None
        response = slice(targets[0], targets[-1] + 1)
        return Sample(self.ids[: targets[0]], self.ids[response], self.is_target[response])


class Draft(NamedTuple):
    """A row as text."""

    text: str
    spans: list[Span]  # that carry loss
    is_chat: bool
    shared: int = 0  # characters that other rows are likely to begin with too
    has_calls: bool = False  # that carry loss


@dataclass(frozen=True)
class SftEncoder:
    """The encoding of a table of demonstrations."""

    data: DataConfig
    turns: TurnFinder
    max_length: int | None

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {"is_target": pa.list_(pa.bool_()), "targets": pa.int32(), **dict.fromkeys(_FLAGS, pa.bool_())}

    def key(self) -> Any:
        keys = [self.data.prompt_key, self.data.answer_key, self.data.drop_thinking]
        return ["demonstrations", keys, self.max_length, sorted(self.turns.stop_ids), self.turns.chat.key()]

    def encode(self, row: Row, draft: Draft | None = None) -> dict[str, Any]:
        found = self(row, draft)
        return vars(found) | {"targets": np.count_nonzero(found.is_target)}

    def decode(self, record: dict[str, Any]) -> SftExample:
        return SftExample(record["ids"], record["is_target"], **{name: record[name] for name in _FLAGS})

    def __call__(self, row: Row, draft: Draft | None = None) -> SftExample:
        text, spans, is_chat, shared, has_calls = draft or self.draft(row)
        ids, is_target = self.turns.chat.tokens.encode(text, row.origin, spans, self.max_length, shared)
        if not is_chat:
            ids, is_target = self._with_ends(ids, is_target, is_ended=text.endswith(self.turns.stop_tokens))
        is_target[:1] = False  # nothing predicts it
        kept = slice(self.max_length)
        is_cut = bool(self.max_length and is_target[self.max_length :].any())
        return SftExample(np.array(ids[kept], dtype=np.int32), is_target[kept], is_cut, is_chat, has_calls)

    def draft(self, row: Row) -> Draft:
        check_media(row)
        data = self.data
        answer_keys = ["completion", "answer"] if data.answer_key == "answer" else [data.answer_key]
        answer_key = next((key for key in answer_keys if not is_gap(row.columns.get(key))), None)
        messages = self._conversation(row, answer_key)
        if messages:
            return self._from_messages(messages, row)
        if answer_key is None and row.find(["chosen"]) and row.find(["rejected"]):
            raise preference_error(row)
        prompt_key = data.prompt_key or row.find(["prompt", "question"])
        if prompt_key is None:
            return self._from_text("", _text(row))
        prompt = prompt_of(row, data.prompt_key)
        answer = _answer(row, answer_key, answer_keys)
        check_answer(answer, str(answer_key), row)
        check_columns(self.turns.chat, prompt, row, prompt_key)
        return self._from_pair(prompt, answer, answer_key == "completion", row)

    def _conversation(self, row: Row, answer_key: str | None) -> Messages | None:
        """Return the messages of a row that has its prompt and its answer in one column."""
        if answer_key == "chosen":
            chosen = read_messages(row.columns["chosen"], row.origin) if is_chat(row.columns["chosen"]) else []
            repeats_prompt = len(chosen) > 1 and chosen[0]["role"] != "assistant"  # as in most sets of preferences
            return [*map(without_loss, chosen[:-1]), chosen[-1]] if repeats_prompt else None
        prompt_key = self.data.prompt_key
        is_whole = prompt_key is None or (prompt_key == "messages" and answer_key is None)
        if not (is_whole and row.find(["messages"])):
            return None
        if not is_chat(row.columns["messages"]):
            raise ConfigError(f"{row.origin}: `messages` must be a list of {{role, content}}.")
        messages = read_messages(row.columns["messages"], row.origin)
        check_answer(messages, "messages", row)
        check_columns(self.turns.chat, messages, row, None if answer_key else "messages")
        return messages

    def _from_pair(self, prompt: str | Messages, answer: str | Messages, continues: bool, row: Row) -> Draft:
        chat = self.turns.chat
        text = as_it_is(chat, prompt, row) if isinstance(prompt, str) else None
        if text is not None and isinstance(answer, str):
            reply = self._reply({"role": "assistant", "content": answer})["content"]
            if chat.template is None:
                # A completion continues its prompt, and an answer starts a line of its own.
                return self._from_text(text, reply if continues else f"\n{reply}")
            whole = text + reply + (self.turns.closing_token or chat.tokenizer.eos_token or "")
            return Draft(whole, [(len(text), len(whole))], is_chat=True)
        if text is not None and chat.template is not None:
            raise ConfigError(
                f"{row.origin}: the prompt has been through the chat template, so give the answer as text."
            )
        asked = map(without_loss, as_messages(prompt, "user"))
        return self._from_messages([*asked, *as_messages(answer, "assistant")], row)

    def _from_messages(self, messages: Messages, row: Row) -> Draft:
        messages = [self._reply(message) if message["role"] == "assistant" else message for message in messages]
        rendered = render_dialogue(self.turns.chat, messages, row)
        text, spans = self.turns.assistant_spans(rendered, row.origin)
        # The template's opening and the system prompt are the same in many rows.
        starts = (piece.start for piece in rendered.pieces if rendered.messages[piece.message]["role"] != "system")
        shared = min(next(starts, 0), spans[0][0]) if spans else 0
        has_calls = any("tool_calls" in message and carries_loss(message) for message in messages)
        return Draft(text, spans, is_chat=True, shared=shared, has_calls=has_calls)

    def _reply(self, message: Message) -> Message:
        """Return the assistant's message without a closing token of its own, since its turn gets one."""
        content = message["content"].rstrip()
        for token in filter(None, [self.turns.closing_token, *self.turns.stop_tokens]):
            if content.endswith(token):
                content = content.removesuffix(token)
                message = message | {"content": content}
        return without_thinking(message) if self.data.drop_thinking else message

    def _from_text(self, prompt: str, completion: str) -> Draft:
        if completion.rstrip().endswith(self.turns.stop_tokens):
            completion = completion.rstrip()
        return Draft(prompt + completion, [(len(prompt), len(prompt) + len(completion))], is_chat=False)

    def _with_ends(self, ids: list[int], is_target: np.ndarray, is_ended: bool) -> tuple[list[int], np.ndarray]:
        """Give plain text the BOS and the EOS that it lacks."""
        tokens, eos = self.turns.chat.tokens, self.turns.chat.tokenizer.eos_token_id
        start = tokens.missing_start(ids)
        end = [] if is_ended else tokens.affixes[1]
        if not is_ended and eos is not None and end[-1:] != [eos]:
            end = [*end, eos]
        return start + ids + end, np.concatenate([np.zeros(len(start), bool), is_target, np.ones(len(end), bool)])


def _text(row: Row) -> str:
    text = row.columns.get("text")
    if not isinstance(text, str):
        raise ConfigError(
            f"{row.origin} has none of `messages`, `prompt`, `question` or `text`; its columns are "
            f"{list(row.columns)}. Rename them, or set data.prompt_key and data.answer_key."
        )
    return text


def _answer(row: Row, key: str | None, keys: list[str]) -> str | Messages:
    answer = row.columns[key] if key else None
    if type(answer) in (int, float):
        return f"{Decimal(str(answer)):f}"
    if not (isinstance(answer, str) or is_chat(answer)):
        raise ConfigError(
            f"{row.origin} has no text or messages in {' or '.join(f'`{key}`' for key in keys)}; its columns "
            f"are {list(row.columns)}. Add it, or name its column with data.answer_key."
        )
    return answer if isinstance(answer, str) else read_messages(answer, row.origin)  # type: ignore[arg-type]
