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
from trainers.data.messages import is_gap, nested, read_calls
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


class Forms:
    def __init__(self, data: DataConfig) -> None:
        self._own = [key for key in (data.prompt_key, data.answer_key) if key]
        self._data = data
        self.spellings = {name.lower(): name for name in (*NAMES, *self._own)}

    def __call__(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        columns, seen = dict(record), set()
        for written, value in record.items():
            if (name := self.spellings.get(written.strip().lower(), written)) in seen:
                raise ConfigError(f"{origin} has `{name}` twice, in different letter case. Rename one.")
            seen.add(name)
            if is_gap(value) and name in NAMES and name != self._data.answer_key:
                value = None
            columns[name] = _from_cell(value, origin) if name in _CHAT_COLUMNS or name in self._own else value

        def add(name: str, value: Any) -> None:
            if is_gap(columns.get(name)) and value is not None:
                columns[name] = value

        for key in self._own:
            add(key, _nested(columns, key))
        if isinstance(turns := columns.get("conversations"), list) and not columns.get("messages"):  # ShareGPT
            add("messages", [_message(turn, origin) for turn in turns])
        add("question", columns.get("problem"))
        if columns.get("question") is None:
            if isinstance(columns.get("instruction"), str):  # Alpaca and Dolly
                parts = [columns.get(key) for key in ("instruction", "input", "context")]
                add("prompt", _after_history([str(part) for part in parts if part or part == 0], columns, origin))
        elif (
            isinstance(columns["question"], str)
            and self._data.prompt_key in (None, "prompt")
            and not columns.get("prompt")
        ):  # SQuAD and its like
            prompt = _after_history(self._around_question(columns), columns, origin)
            add("prompt", None if prompt == columns["question"] else prompt)
        if not self._data.prompt_key:
            add("system", columns.get("system_prompt"))  # OpenOrca
        if (truth := _nested(columns, GROUND_TRUTH)) is not None and "answer" in self._own:
            columns["answer"] = truth  # verl reads nothing else, and its files may keep a worked answer beside it
        if "answer" in self._own:
            add("answer", columns.get("output"))
            add("answer", columns.get("response"))
        return columns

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


def _nested(columns: dict[str, Any], key: str) -> Any:
    return reduce(lambda node, part: node.get(part) if isinstance(node, dict) else None, key.split("."), columns)  # type: ignore[arg-type,return-value]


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


def _after_history(parts: list[str], columns: dict[str, Any], origin: str) -> Any:
    text = "\n\n".join(parts)
    if (history := columns.get("history") or "[]") == "[]":
        return text
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ConfigError(f"{origin}: `history` must be a list of [instruction, output].")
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
