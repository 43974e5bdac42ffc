"""Rows as prompts: found in the row, put through the chat template, tokenized, and checked to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import DataConfig
from trainers.data.sources import Row

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Prompt:
    content: str | Messages  # as the row has it
    ids: np.ndarray
    row: Row

    @property
    def question(self) -> str:
        return self.content if isinstance(self.content, str) else self.content[-1]["content"]


def make_prompts(rows: Sequence[Row], data: DataConfig, tokenizer: Any) -> list[Prompt]:
    template = _template(data, tokenizer)
    prompts = []
    for row in rows:
        content = _content(row, data.prompt_key)
        if template is not None:
            text = _render(content, row, template, data, tokenizer)
        elif isinstance(content, str):
            text = content
        else:
            raise ConfigError(f"{row.origin} has messages, but there is no chat template. Set data.chat_template.")
        try:
            # A template writes its own special tokens; plain text gets the tokenizer's.
            ids = tokenizer(text, add_special_tokens=template is None, verbose=False)["input_ids"]
        except TypeError:
            raise ConfigError(f"{row.origin}: the prompt is not valid Unicode. Correct the row.") from None
        if not ids:
            raise ConfigError(f"{row.origin}: the prompt has no tokens. Check the row and model.tokenizer.")
        prompts.append(Prompt(content, np.array(ids, dtype=np.int32), row))
    return prompts


def check_fit(prompts: Sequence[Prompt], new_tokens: int, context: int | None, vocabulary: int) -> None:
    """Refuse prompts that the model cannot read or answer in full. None is ever cut or dropped."""
    if (highest := max(prompt.ids.max() for prompt in prompts)) >= vocabulary:
        raise ConfigError(
            f"The prompts have token id {highest}, and the model has {vocabulary} embeddings. "
            "Set model.tokenizer to the model's own."
        )
    over = [prompt for prompt in prompts if context and len(prompt.ids) + new_tokens > context]
    if context and over:
        longest = max(over, key=lambda prompt: len(prompt.ids))
        room = context - len(longest.ids)
        lower = f"Set rollout.max_new_tokens={room} or less, or shorten" if room > 0 else "Shorten or remove"
        raise ConfigError(
            f"{len(over)} of {len(prompts)} prompts do not fit the model's context of {context} tokens with "
            f"rollout.max_new_tokens={new_tokens}. The longest ({longest.row.origin}) has "
            f"{len(longest.ids)} tokens. {lower} those prompts."
        )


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


def _content(row: Row, prompt_key: str | None) -> str | Messages:
    keys = [prompt_key] if prompt_key else ["prompt", "question"]
    key = next((key for key in keys if row.columns.get(key) is not None), None)
    if key is None:
        raise ConfigError(
            f"{row.origin} has no {' or '.join(f'`{key}`' for key in keys)}; its columns are "
            f"{list(row.columns)}. Add it, or name the prompt's column with data.prompt_key."
        )
    content = row.columns[key]
    is_text = isinstance(content, str) and content.strip()
    is_chat = isinstance(content, list) and content and all(map(_is_message, content))
    if not (is_text or is_chat):
        raise ConfigError(f"{row.origin}: `{key}` must be some text, or a list of {{role, content}} messages.")
    return content


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))


def _render(content: str | Messages, row: Row, template: str, data: DataConfig, tokenizer: Any) -> str:
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    is_begun = messages[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
            tokenize=False,
            **data.chat_template_kwargs,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The chat template fails on {row.origin} ({brief(error)}). Correct the row or data.chat_template."
        ) from None
