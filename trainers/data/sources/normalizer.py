"""Rows in other tools' forms, given the columns that the trainer reads. Their own columns stay, for rewards."""

import ast
import contextlib
import itertools
import json
import re
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.messages import is_gap, nested, read_calls
from trainers.data.readers.limits import check_depth, too_deep

NAMES = (
    "prompt", "question", "problem", "instruction", "input", "context", "history", "messages", "conversations",
    "text", "system", "answer", "completion", "output", "response", "tools", "data_source", "reward_model",
    "extra_info", "system_prompt", "chat_template_kwargs",
)  # fmt: skip
GROUND_TRUTH = "reward_model.ground_truth"
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
_OTHER_SPEAKERS = ("system", "developer", "tool_call", "tool_response")
_CHAT_COLUMNS = ("messages", "conversations", "prompt", "question", "completion", "tools")


class ColumnNormalizer:
    def __init__(self, data: DataConfig) -> None:
        self._own = [key for key in (data.prompt_key, data.answer_key) if key]
        self._data = data
        self.spellings = {name.lower(): name for name in (*NAMES, *self._own)}

    def __call__(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        columns = self._spelled(record, origin)
        for key in self._own:
            _add(columns, key, _nested(columns, key))
        turns = columns.get("conversations")
        if isinstance(turns, list) and not columns.get("messages"):  # ShareGPT
            _add(columns, "messages", [_message(turn, origin) for turn in turns])
        if columns.get("messages"):
            _add(columns, "tools", columns.get("functions"))  # OpenAI's older name
        _add(columns, "question", columns.get("problem"))
        _add(columns, "prompt", self._prompt(columns, origin))
        if not self._data.prompt_key:
            _add(columns, "system", columns.get("system_prompt"))  # OpenOrca
        if "answer" in self._own:
            truth = _nested(columns, GROUND_TRUTH)
            if truth is not None:  # verl reads nothing else, and its files may keep a worked answer beside it.
                columns["answer"] = truth
            _add(columns, "answer", columns.get("output"))
            _add(columns, "answer", columns.get("response"))
        return columns

    def _spelled(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        """Return the record with the known columns also under their usual names, and with their cells read."""
        columns, seen = dict(record), set()
        for written, value in record.items():
            name = self.spellings.get(written.strip().lower(), written)
            if name in seen:
                raise ConfigError(f"{origin} has `{name}` twice, in different letter case. Rename one.")
            seen.add(name)
            if is_gap(value) and name in NAMES and name != self._data.answer_key:
                value = None
            columns[name] = _from_cell(value, origin) if name in _CHAT_COLUMNS or name in self._own else value
        return columns

    def _prompt(self, columns: dict[str, Any], origin: str) -> Any:
        """Return the prompt of a row that has it in several columns, or else None."""
        question, history = columns.get("question"), columns.get("history")
        if question is None and isinstance(columns.get("instruction"), str):  # Alpaca and Dolly
            if history and history != "[]" and not _is_history(history):
                raise ConfigError(f"{origin}: `history` must be a list of [instruction, output].")
            parts = [columns.get(key) for key in ("instruction", "input", "context")]
            return _after_history([str(part) for part in parts if part or part == 0], history)
        if isinstance(question, str) and self._data.prompt_key in (None, "prompt"):  # SQuAD and its like
            prompt = _after_history(self._around_question(columns), history)
            return None if prompt == question else prompt
        return None

    def _around_question(self, columns: dict[str, Any]) -> list[str]:
        """Return the instruction, the context and the question, without one that another holds already."""
        question = columns["question"]
        parts = []
        for key in ("instruction", "context"):
            part = columns.get(key)
            if key != self._data.answer_key and isinstance(part, str) and part.strip() not in question:
                parts.append(part)
        instruction = columns.get("instruction")
        return parts if instruction in parts and question in str(instruction) else [*parts, question]


def _add(columns: dict[str, Any], name: str, value: Any) -> None:
    if value is not None and is_gap(columns.get(name)):
        columns[name] = value


def _nested(columns: dict[str, Any], key: str) -> Any:
    """Return the value at a dotted key, or None."""
    node: Any = columns
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return node


def _from_cell(value: Any, origin: str) -> Any:
    """Messages that a table holds as JSON, or as pandas writes them."""
    if not (isinstance(value, str) and _MESSAGES.match(value)):
        return value
    for parse in (json.loads, ast.literal_eval):  # which reads literals, and runs nothing
        try:
            messages = parse(value)
        except (RecursionError, MemoryError):
            raise too_deep(origin) from None
        except (ValueError, SyntaxError) as error:
            if "too many nested" in str(error):  # Python's parser stops at 200 levels.
                raise too_deep(origin) from None
            continue
        check_depth(messages, origin)
        return messages
    raise ConfigError(f"{origin} has a cell that begins as messages do, and cannot be read as them. Write it as JSON.")


def _is_history(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)


def _after_history(parts: list[str], history: Any) -> Any:
    text = "\n\n".join(parts)
    if not (history and _is_history(history)):
        return text
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": said} for said in (*itertools.chain(*history), text)]


def _message(turn: Any, origin: str) -> Any:
    if not (isinstance(turn, dict) and isinstance(speaker := turn.get("from"), str)):
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}  # such as its weight
    if speaker == "function_call":
        with contextlib.suppress(ValueError):
            calls = [nested(call) for call in read_calls(turn.get("value"), origin)]
            return rest | {"role": "assistant", "content": "", "tool_calls": calls}
    if (role := _SPEAKERS.get(speaker, speaker)) not in (*_OTHER_SPEAKERS, *_SPEAKERS.values()):
        raise ConfigError(f"{origin} has a turn from `{speaker}` that cannot be read. Use human, gpt or system.")
    return rest | {"role": role, "content": turn.get("value")}
