"""Rows of preferences as other tools write them, read into one form: a prompt, and responses that are good or bad."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.columns import (
    LABEL_COLUMNS,
    PROMPT_COLUMNS,
    answer_columns,
    occurs_in,
    quote_columns,
    read_prompt,
)
from trainers.data.chat.messages import Messages, as_answer, as_messages, is_chat, read_messages
from trainers.data.row import Row, is_missing
from trainers.data.sources.normalizer import from_sharegpt, parse_if_messages

SIDES = ("chosen", "rejected")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
REPEATED_PROMPT_CHARACTERS = 40  # A shorter prompt, such as "Hello", may well be how both responses begin.

Content = str | Messages


class Preference(NamedTuple):
    """A pair, whose chosen response comes first, or one response with a label."""

    prompt: Content  # It is empty if the responses hold it, in a form that only their tokens can tell apart.
    prompt_column: str  # where it came from
    responses: list[Content]
    is_good: bool = True  # of the first response
    margin: float = 0.0  # by which a reward model is to prefer the chosen one


def is_labelled(row: Row) -> bool:
    """Return whether the row has no pair. A table that mixes both kinds has nulls in the other's columns."""
    return all(is_missing(row.columns.get(side)) for side in SIDES)


def read_pair(row: Row, data: DataConfig) -> Preference:
    """Return a row's pair. Its prompt has a column of its own, or is the common start of both sides."""
    if not all(side in row.columns for side in SIDES):
        fix = "For single responses with a label, use algo=kto." if _find(row, LABEL_COLUMNS) else "Rename them."
        raise ConfigError(f"{row.origin} needs `chosen` and `rejected`; its columns are {list(row.columns)}. {fix}")
    sides = [_read_response(row, side) for side in SIDES]
    margin = _read_margin(row)
    column = data.prompt_key or row.find([*PROMPT_COLUMNS, "messages"])
    if any(map(_has_prompt, sides)):
        history, responses = _split_common_start([as_messages(side, "assistant") for side in sides])
        if data.prompt_key not in (None, *SIDES) and history and not occurs_in(read_prompt(row, column), history):
            raise ConfigError(
                f"{row.origin}: `chosen` and `rejected` begin with another prompt than `{column}`. Correct the row, or "
                "set data.prompt_key=chosen to train on theirs."
            )
        return Preference(history, "chosen", responses, margin=margin)
    if column is None:
        _refuse_unread_text(row, sides)
    if column is None or column in SIDES:
        return Preference("", "chosen", sides, margin=margin)
    prompt = _without_reply(read_prompt(row, column), sides[0], column, row)
    return Preference(prompt, column, _without_repeated_prompt(sides, prompt), margin=margin)


def read_labelled(row: Row, data: DataConfig) -> Preference:
    """Return a row's one response, with its label. It is a completion or an answer, or ends a conversation."""
    is_good = _read_label(row)
    candidates = answer_columns(data)
    prompt_column = data.prompt_key or row.find([*PROMPT_COLUMNS, "messages"])
    answer_column = row.find(candidates) or next((name for name in candidates if name in row.columns), None)
    if answer_column:
        response = _read_response(row, answer_column)
        prompt = _without_reply(read_prompt(row, prompt_column), response, str(prompt_column), row)
        return Preference(prompt, str(prompt_column), [response], is_good)

    if is_chat(row.columns.get("messages")):
        *history, reply = read_messages(row.columns["messages"], row.origin)
        if history and reply["role"] == "assistant":
            return Preference(history, "messages", [[reply]], is_good)
    raise ConfigError(
        f"{row.origin} has no response, in {quote_columns(candidates)} or at the end of `messages`; its columns "
        f"are {list(row.columns)}. Add it, or name its column with data.answer_key."
    )


def has_empty_response(preference: Preference) -> bool:
    responses = preference.responses
    texts = [response for response in responses if isinstance(response, str)]
    if not preference.prompt and len(set(texts)) == 2:  # Their common start is the prompt.
        shared = len(os.path.commonprefix(texts))  # noqa: RUF071
        responses = [text[shared:] for text in texts]
    return any(map(_is_empty, responses))


def _is_empty(response: Content) -> bool:
    replies = [message for message in as_messages(response, "assistant") if message["role"] == "assistant"]
    return not any(reply["content"].strip() or "tool_calls" in reply for reply in replies)


def _read_response(row: Row, column: str) -> Content:
    cell = row.columns[column]
    if is_missing(cell) or cell == []:
        return ""
    cell = parse_if_messages(cell, row.origin)
    if isinstance(cell, dict):  # LLaMA-Factory writes one message by itself.
        cell = [cell]
    if isinstance(cell, list):
        cell = [from_sharegpt(turn, row.origin) for turn in cell]
    response = as_answer(cell, row.origin)
    if response is None:
        raise ConfigError(f"{row.origin}: `{column}` must be some text, or messages: {{role, content}}.")
    return response


def _refuse_unread_text(row: Row, sides: list[Content]) -> None:
    """Before the sides are taken for whole texts, make sure that no other column may be their prompt."""
    shown = as_messages(sides[0], "assistant")
    unread = [
        name
        for name, value in row.columns.items()
        if name.strip().lower() not in (*SIDES, "margin")
        and (isinstance(value, str) or is_chat(value))
        and not occurs_in(value, shown)
    ]
    if unread:
        raise ConfigError(
            f"{row.origin} has no `prompt`, and may have one in {quote_columns(unread)}. Name its column with "
            "data.prompt_key, or set data.prompt_key=chosen if both sides are whole texts."
        )


def _without_reply(prompt: Content, response: Content, column: str, row: Row) -> Content:
    """Return the prompt without a last turn that is the response itself, as a column for SFT has it."""
    if isinstance(prompt, str) or prompt[-1]["role"] != "assistant":
        return prompt
    *history, reply = prompt
    if history and [reply] == as_messages(response, "assistant"):
        return history
    raise ConfigError(
        f"{row.origin}: `{column}` ends with a turn of the assistant's, which no response can follow. Move it into the "
        "responses, or remove it."
    )


def _without_repeated_prompt(sides: list[Content], prompt: Content) -> list[Content]:
    if not isinstance(prompt, str) or len(prompt) < REPEATED_PROMPT_CHARACTERS:
        return sides
    rests: list[Content] = [side[len(prompt) :] for side in sides if isinstance(side, str) and side.startswith(prompt)]
    return rests if len(rests) == len(sides) else sides


def _has_prompt(side: Content) -> bool:
    return not isinstance(side, str) and side[0]["role"] != "assistant"


def _split_common_start(sides: list[Messages]) -> tuple[Messages, list[Content]]:
    """Return the messages that both sides begin with, and the rest of each, which has at least its last message."""
    chosen, rejected = sides
    length = 0
    while length < min(len(chosen), len(rejected)) - 1 and chosen[length] == rejected[length]:
        length += 1
    return chosen[:length], [chosen[length:], rejected[length:]]


def _read_label(row: Row) -> bool:
    column = _find(row, LABEL_COLUMNS)
    if column is None:
        raise ConfigError(
            f"{row.origin} has no `label`, and no `chosen` and `rejected`; its columns are {list(row.columns)}. "
            "Add one: true for a good response, and false for a bad one."
        )
    value = row.columns[column]
    is_good = _LABELS.get(str(value).strip().lower())
    if is_good is None:
        raise ConfigError(f"{row.origin}: `{column}` is {value!r:.40}. Write true or false, or 1 or 0.")
    return is_good


def _read_margin(row: Row) -> float:
    """Return the row's margin, or NaN if it is no number. Only a reward model reads it, and refuses that."""
    column = _find(row, ["margin"])
    value: Any = row.columns[column] if column else None
    if is_missing(value) or value == "":
        return 0.0
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _find(row: Row, names: Iterable[str]) -> str | None:
    """Return the row's own spelling of the first of these columns that it has."""
    spellings = {spelling.strip().lower(): spelling for spelling in row.columns}
    return next((spellings[name] for name in names if name in spellings), None)
