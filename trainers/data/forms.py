"""Rows in other tools' forms, given the columns that the trainer reads. Their own columns stay, for rewards."""

import contextlib
import json
from functools import reduce
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig

NAMES = (
    *("prompt", "question", "problem", "instruction", "input", "messages", "conversations", "text", "system"),
    *("answer", "completion", "output", "response", "tools", "data_source", "reward_model", "extra_info"),
)
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}


class Forms:
    def __init__(self, data: DataConfig) -> None:
        self._own = [key for key in (data.prompt_key, data.answer_key) if key]
        self.spellings = {name.lower(): name for name in (*NAMES, *self._own)}

    def __call__(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for written, value in record.items():
            if (name := self.spellings.get(written.strip().lower(), written)) in columns:
                raise ConfigError(f"{origin} has `{name}` twice, in different letter case. Rename one.")
            columns[name] = _from_cell(value) if name in ("messages", "conversations", "prompt") else value

        def add(name: str, value: Any) -> None:
            if columns.get(name) is None and value is not None:
                columns[name] = value

        for key in self._own:
            add(key, _nested(columns, key))
        if isinstance(turns := columns.get("conversations"), list):  # ShareGPT
            add("messages", [_message(turn) for turn in turns])
        if isinstance(instruction := columns.get("instruction"), str) and columns.get("question") is None:  # Alpaca
            add("prompt", f"{instruction}\n\n{columns['input']}" if columns.get("input") else instruction)
        add("question", columns.get("problem"))
        for key in ("reward_model.ground_truth", "output", "response"):  # verl's, Alpaca's, and others'
            add("answer", _nested(columns, key))
        return columns


def _nested(columns: dict[str, Any], key: str) -> Any:
    return reduce(lambda node, part: node.get(part) if isinstance(node, dict) else None, key.split("."), columns)  # type: ignore[arg-type,return-value]


def _from_cell(value: Any) -> Any:
    """Messages that a table holds as JSON."""
    if isinstance(value, str) and value.startswith("[{") and ('"role"' in value or '"from"' in value):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(turn: Any) -> Any:
    if not (isinstance(turn, dict) and isinstance(turn.get("from"), str)):
        return turn
    return {"role": _SPEAKERS.get(turn["from"], turn["from"]), "content": turn.get("value")}
