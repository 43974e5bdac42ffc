"""Rows as samples to imitate: chats, prompts with completions, questions with answers, and plain text."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat import Messages, is_chat
from trainers.data.prompts import as_messages, prompt_of
from trainers.data.sample import Sample
from trainers.data.sources import Row
from trainers.data.turns import Turns


@dataclass(frozen=True)
class Demonstration:
    ids: np.ndarray
    is_target: np.ndarray
    is_cut: bool
    is_chat: bool  # whether it went through a template

    def sample(self) -> Sample | None:
        """From its first target to its last, if it has any."""
        targets = np.flatnonzero(self.is_target)
        if not len(targets):
            return None
        response = slice(targets[0], targets[-1] + 1)
        return Sample(self.ids[: targets[0]], self.ids[response], self.is_target[response])


@dataclass(frozen=True)
class Demonstrator:
    """The encoding of a table of demonstrations."""

    data: DataConfig
    turns: Turns
    max_length: int | None

    fields = {"is_target": pa.list_(pa.bool_()), "targets": pa.int32(), "is_cut": pa.bool_(), "is_chat": pa.bool_()}  # noqa: RUF012

    def key(self) -> Any:
        keys = [self.data.prompt_key, self.data.answer_key]
        return ["demonstrations", keys, self.max_length, sorted(self.turns.stop_ids), self.turns.chat.key()]

    def encode(self, row: Row) -> dict[str, Any]:
        found = self(row)
        return vars(found) | {"targets": found.is_target.sum()}

    def decode(self, record: dict[str, Any]) -> Demonstration:
        return Demonstration(record["ids"], record["is_target"], record["is_cut"], record["is_chat"])

    def __call__(self, row: Row) -> Demonstration:
        key = None if self.data.prompt_key else row.find(["messages"])
        if key:
            if not is_chat(row.columns[key]):
                raise ConfigError(
                    f"{row.origin}: `messages` must be a list of {{role, content}}, with text as content."
                )
            return self._from_messages(row.columns[key], 0, row)
        if not self.data.prompt_key and not row.find(["prompt", "question"]):
            if not isinstance(row.columns.get("text"), str):
                raise ConfigError(
                    f"{row.origin} has none of `messages`, `prompt`, `question` or `text`; its columns are "
                    f"{list(row.columns)}. Rename them, or set data.prompt_key and data.answer_key."
                )
            return self._from_text("", row.columns["text"], row)
        prompt, (key, answer) = prompt_of(row, self.data.prompt_key), self._answer(row)
        if self.turns.chat.template is None and isinstance(prompt, str) and isinstance(answer, str):
            # A completion continues its prompt, and an answer starts a line of its own.
            return self._from_text(
                self.turns.chat.lead(row) + prompt, answer if key == "completion" else f"\n{answer}", row
            )
        asked = as_messages(prompt, "user")
        return self._from_messages(asked + as_messages(answer, "assistant"), len(asked), row)

    def _answer(self, row: Row) -> tuple[str, str | Messages]:
        keys = ["completion", "answer"] if self.data.answer_key == "answer" else [self.data.answer_key]
        key = row.find(keys)
        answer = row.columns[key] if key else None
        if type(answer) in (int, float):
            answer = f"{Decimal(str(answer)):f}"
        if not key or not (isinstance(answer, str) or is_chat(answer)):
            raise ConfigError(
                f"{row.origin} has no text or messages in {' or '.join(f'`{key}`' for key in keys)}; its columns "
                f"are {list(row.columns)}. Add it, or name its column with data.answer_key."
            )
        return key, answer  # type: ignore[return-value]

    def _from_messages(self, messages: Messages, first: int, row: Row) -> Demonstration:
        text, spans = self.turns.assistant_spans(messages, first, row)
        return self._fit(*self.turns.chat.encode_spans(text, spans, row.origin, is_rendered=True), is_chat=True)

    def _from_text(self, prompt: str, completion: str, row: Row) -> Demonstration:
        text, eos = prompt + completion, self.turns.chat.tokenizer.eos_token_id
        ids, is_target = self.turns.chat.encode_spans(text, [(len(prompt), len(text))], row.origin, is_rendered=False)
        if eos is not None and ids[-1:] != [eos]:
            ids, is_target = [*ids, eos], np.append(is_target, True)
        return self._fit(ids, is_target, is_chat=False)

    def _fit(self, ids: list[int], is_target: np.ndarray, is_chat: bool) -> Demonstration:
        is_target[:1] = False  # nothing predicts it
        kept = slice(self.max_length)
        is_cut = bool(self.max_length and is_target[self.max_length :].any())
        return Demonstration(np.array(ids[kept], dtype=np.int32), is_target[kept], is_cut, is_chat)
