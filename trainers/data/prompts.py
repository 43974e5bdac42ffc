"""Rows as prompts: found in the row, put through the chat template, tokenized, and checked to fit."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat import Chat, Messages, is_chat
from trainers.data.sources import Row

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  # as the row has it
    ids: np.ndarray
    row: Row

    @property
    def question(self) -> str:
        return self.content if isinstance(self.content, str) else self.content[-1].get("content") or ""


def make_prompts(rows: Sequence[Row], prompt_key: str | None, chat: Chat) -> list[Prompt]:
    prompts = []
    for row in rows:
        content = prompt_of(row, prompt_key)
        if isinstance(content, str) and chat.template is None:
            ids = chat.encode(content, row.origin, is_rendered=False)
        else:
            messages = as_messages(content, "user")
            is_begun = messages[-1]["role"] == "assistant"
            text = chat.render(messages, row, add_generation_prompt=not is_begun, continue_final_message=is_begun)
            ids = chat.encode(text, row.origin, is_rendered=True)
        if not ids:
            raise ConfigError(f"{row.origin}: the prompt has no tokens. Check the row and model.tokenizer.")
        prompts.append(Prompt(content, np.array(ids, dtype=np.int32), row))
    if begun := [p for p in prompts if not isinstance(p.content, str) and p.content[-1]["role"] == "assistant"]:
        log.warning(
            f"{len(begun)} of {len(prompts)} prompts end with an assistant's turn, which responses will continue. "
            f"If that is the answer, take it out. The first is {begun[0].row.origin}."
        )
    return prompts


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
    return content


def as_messages(content: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def check_vocabulary(sequences: Iterable[np.ndarray], vocabulary: int) -> None:
    if (highest := max(ids.max(initial=0) for ids in sequences)) >= vocabulary:
        raise ConfigError(
            f"The data has token id {highest}, and the model has {vocabulary} embeddings. "
            "Set model.tokenizer to the model's own."
        )


def check_fit(prompts: Sequence[Prompt], new_tokens: int, context: int | None, max_length: int | None) -> None:
    """Refuse prompts that the model cannot read or answer in full. None is ever cut or dropped."""
    longest = max(prompts, key=lambda prompt: len(prompt.ids))
    worst = f"The longest ({longest.row.origin}) has {len(longest.ids)} tokens."
    if max_length and (over := sum(len(prompt.ids) > max_length for prompt in prompts)):
        raise ConfigError(
            f"{over} of {len(prompts)} prompts exceed data.max_length={max_length}. {worst} Raise it, or shorten them."
        )
    if context and (over := sum(len(prompt.ids) + new_tokens > context for prompt in prompts)):
        room = context - len(longest.ids)
        lower = f"Set rollout.max_new_tokens={room} or less, or shorten" if room > 0 else "Shorten or remove"
        raise ConfigError(
            f"{over} of {len(prompts)} prompts do not fit the model's context of {context} tokens with "
            f"rollout.max_new_tokens={new_tokens}. {worst} {lower} those prompts."
        )
