"""Rows of preferences as other tools write them, read into one form: a prompt, and responses that are good or bad."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.columns import PROMPT_COLUMNS, quote_columns, read_prompt
from trainers.data.chat.messages import Messages, as_answer, as_messages, is_chat, read_messages
from trainers.data.row import Row, is_missing
from trainers.data.sources.normalizer import from_sharegpt, parse_if_messages

SIDES = ("chosen", "rejected")
LABEL_COLUMNS = ("label", "kto_tag")  # of TRL, and of LLaMA-Factory
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

Content = str | Messages


class Preference(NamedTuple):
    """A pair, whose chosen response comes first, or one response with a label."""

    prompt: Content  # It is empty if the responses hold it, in a form that only their tokens can tell apart.
    prompt_column: str  # where it came from
    responses: list[Content]
    is_good: bool = True  # of the first response
    margin: float = 0.0  # by which a reward model is to prefer the chosen one


def is_pair(row: Row) -> bool:
    return all(side in row.columns for side in SIDES)


def read_pair(row: Row, data: DataConfig) -> Preference:
    """Return a row's pair. Its prompt has a column of its own, or is the common start of both sides."""
    if not is_pair(row):
        fix = "For single responses with a label, use algo=kto." if _find(row, LABEL_COLUMNS) else "Rename them."
        raise ConfigError(f"{row.origin} needs `chosen` and `rejected`; its columns are {list(row.columns)}. {fix}")
    sides = [_read_response(row, side) for side in SIDES]
    margin = _read_margin(row)
    if any(map(_has_prompt, sides)):
        prompt, responses = _split_common_start([as_messages(side, "assistant") for side in sides])
        return Preference(prompt, "chosen", responses, margin=margin)
    if data.prompt_key in SIDES or not (data.prompt_key or row.find([*PROMPT_COLUMNS, "messages"])):
        return Preference("", "chosen", sides, margin=margin)
    column = data.prompt_key or row.find([*PROMPT_COLUMNS, "messages"])
    return Preference(read_prompt(row, column), str(column), sides, margin=margin)


def read_labelled(row: Row, data: DataConfig) -> Preference:
    """Return a row's one response, with its label. It is a completion or an answer, or ends a conversation."""
    is_good = _read_label(row)
    answer_columns = ["completion", "answer"] if data.answer_key == "answer" else [data.answer_key]
    prompt_column = data.prompt_key or row.find([*PROMPT_COLUMNS, "messages"])
    answer_column = row.find(answer_columns) or next((name for name in answer_columns if name in row.columns), None)
    if answer_column:
        prompt = read_prompt(row, prompt_column)
        return Preference(prompt, str(prompt_column), [_read_response(row, answer_column)], is_good)

    if is_chat(row.columns.get("messages")):
        *history, reply = read_messages(row.columns["messages"], row.origin)
        if history and reply["role"] == "assistant":
            return Preference(history, "messages", [[reply]], is_good)
    raise ConfigError(
        f"{row.origin} has no response, in {quote_columns(answer_columns)} or at the end of `messages`; its columns "
        f"are {list(row.columns)}. Add it, or name its column with data.answer_key."
    )


def is_empty(response: Content) -> bool:
    """Return whether the assistant says nothing in it."""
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
