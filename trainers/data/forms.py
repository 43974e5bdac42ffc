"""Rows in other tools' forms, given the columns that the trainer reads. Their own columns stay, for rewards."""

import ast
import contextlib
import itertools
import json
import re
from functools import reduce
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig

NAMES = (
    "prompt", "question", "problem", "instruction", "input", "context", "history", "messages", "conversations",
    "text", "system", "answer", "completion", "output", "response", "tools", "data_source", "reward_model",
    "extra_info",
)  # fmt: skip
GROUND_TRUTH = "reward_model.ground_truth"
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}


class Forms:
    def __init__(self, data: DataConfig) -> None:
        self._own = [key for key in (data.prompt_key, data.answer_key) if key]
        self.spellings = {name.lower(): name for name in (*NAMES, *self._own)}

    def __call__(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        columns, seen = dict(record), set()
        for written, value in record.items():
            if (name := self.spellings.get(written.strip().lower(), written)) in seen:
                raise ConfigError(f"{origin} has `{name}` twice, in different letter case. Rename one.")
            seen.add(name)
            is_chat = name in ("messages", "conversations", "prompt", "question", "completion", "tools", *self._own)
            columns[name] = _from_cell(value, origin) if is_chat else value

        def add(name: str, value: Any) -> None:
            if columns.get(name) is None and value is not None:
                columns[name] = value

        for key in self._own:
            add(key, _nested(columns, key))
        if isinstance(turns := columns.get("conversations"), list) and not columns.get("messages"):  # ShareGPT
            add("messages", [_message(turn, origin) for turn in turns])
        if isinstance(columns.get("instruction"), str) and columns.get("question") is None:  # Alpaca and Dolly
            add("prompt", _instructed(columns, origin))
        add("question", columns.get("problem"))
        if (truth := _nested(columns, GROUND_TRUTH)) is not None and "answer" in self._own:
            columns["answer"] = truth  # verl reads nothing else, and its files may keep a worked answer beside it
        for key in ("output", "response"):
            add("answer", columns.get(key))
        return columns


def _nested(columns: dict[str, Any], key: str) -> Any:
    return reduce(lambda node, part: node.get(part) if isinstance(node, dict) else None, key.split("."), columns)  # type: ignore[arg-type,return-value]


def _from_cell(value: Any, origin: str) -> Any:
    """Messages that a table holds as JSON, or as pandas writes them."""
    if not (isinstance(value, str) and _MESSAGES.match(value)):
        return value
    for parse in (json.loads, ast.literal_eval):  # which reads literals, and runs nothing
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(value)
    raise ConfigError(f"{origin} has a cell that begins as messages do, and cannot be read as them. Write it as JSON.")


def _instructed(columns: dict[str, Any], origin: str) -> Any:
    text = "\n\n".join(str(columns[key]) for key in ("instruction", "input", "context") if columns.get(key))
    if (history := columns.get("history") or "[]") == "[]":
        return text
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ConfigError(f"{origin}: `history` must be a list of [instruction, output].")
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": said} for said in (*itertools.chain(*history), text)]


def _message(turn: Any, origin: str) -> Any:
    if not (isinstance(turn, dict) and isinstance(speaker := turn.get("from"), str)):
        return turn
    if speaker == "function_call":
        with contextlib.suppress(TypeError, ValueError):
            call = {"type": "function", "function": json.loads(turn.get("value", ""))}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
    if (role := _SPEAKERS.get(speaker, speaker)) not in ("system", *_SPEAKERS.values()):
        raise ConfigError(f"{origin} has a turn from `{speaker}` that cannot be read. Use human, gpt or system.")
    return {"role": role, "content": turn.get("value")}
