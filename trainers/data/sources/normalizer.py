"""Rows in other tools' formats, given the columns that the trainer reads. Their own columns stay, for rewards."""

import ast
import contextlib
import json
import re
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.tool_calls import read_calls, to_openai_form
from trainers.data.readers.limits import check_depth, too_deep_error
from trainers.data.row import is_missing

KNOWN_COLUMNS = (
    "prompt", "question", "problem", "instruction", "input", "context", "history", "messages", "conversations",
    "text", "system", "answer", "completion", "output", "response", "tools", "data_source", "reward_model",
    "extra_info", "system_prompt", "chat_template_kwargs", "chosen", "rejected",
)  # fmt: skip
_FOR_REWARDS = ("reward_model", "extra_info")  # They are passed on, whatever they hold.
_MESSAGE_COLUMNS = ("messages", "conversations", "prompt", "question", "completion", "tools")
_START_OF_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHAREGPT_ALIASES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_ROLES = ("user", "assistant", "tool", "system", "developer", "tool_call", "tool_response")


class ColumnNormalizer:
    """Adds `prompt`, `messages`, `answer` and the like to a record that has them under other names or in parts."""

    def __init__(self, data: DataConfig) -> None:
        self._data = data
        self._configured_columns = [key for key in (data.prompt_key, data.answer_key) if key]
        # Each column's usual spelling, by its name in lower case.
        self.known_columns = {name.lower(): name for name in (*KNOWN_COLUMNS, *self._configured_columns)}

    def __call__(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        columns = self._respell(record, origin)
        for key in self._configured_columns:
            _set_default(columns, key, _get_dotted(columns, key))

        turns = columns.get("conversations")
        if isinstance(turns, list) and not columns.get("messages"):
            _set_default(columns, "messages", [from_sharegpt(turn, origin) for turn in turns])
        if columns.get("messages"):
            _set_default(columns, "tools", columns.get("functions"))  # OpenAI's older name

        _set_default(columns, "question", columns.get("problem"))
        _set_default(columns, "prompt", self._assemble_prompt(columns, origin))
        if not self._data.prompt_key:
            _set_default(columns, "system", columns.get("system_prompt"))  # OpenOrca

        if "answer" in self._configured_columns:
            ground_truth = _get_dotted(columns, "reward_model.ground_truth")
            if ground_truth is not None:  # verl reads nothing else, and its files may keep a worked answer beside it.
                columns["answer"] = ground_truth
            _set_default(columns, "answer", columns.get("output"))
            _set_default(columns, "answer", columns.get("response"))
        return columns

    def _respell(self, record: dict[str, Any], origin: str) -> dict[str, Any]:
        """Return the record with the known columns also under their usual spelling, and with their cells parsed."""
        columns = dict(record)
        seen = set()
        for spelling, value in record.items():
            name = self.known_columns.get(spelling.strip().lower(), spelling)
            if name in seen:
                raise ConfigError(f"{origin} has `{name}` twice, in different letter case. Rename one.")
            seen.add(name)
            if is_missing(value) and name in KNOWN_COLUMNS and name != self._data.answer_key:
                value = None
            if isinstance(value, bytes) and name.lower() in self.known_columns and name not in _FOR_REWARDS:
                value = _as_text(value, name, origin)
            if name in _MESSAGE_COLUMNS or name in self._configured_columns:
                value = parse_if_messages(value, origin)
            columns[name] = value
        return columns

    def _assemble_prompt(self, columns: dict[str, Any], origin: str) -> Any:
        """Return the prompt of a row that has it in several columns, or else None."""
        question = columns.get("question")
        history = columns.get("history")
        if question is None and isinstance(columns.get("instruction"), str):  # Alpaca and Dolly
            if history and history != "[]" and not _is_history(history):
                raise ConfigError(f"{origin}: `history` must be a list of [instruction, output].")
            cells = [columns.get(name) for name in ("instruction", "input", "context")]
            return _join_prompt([str(cell) for cell in cells if cell or cell == 0], history)
        if isinstance(question, str) and self._data.prompt_key in (None, "prompt"):  # SQuAD and its like
            prompt = _join_prompt(self._question_parts(columns), history)
            return None if prompt == question else prompt
        return None

    def _question_parts(self, columns: dict[str, Any]) -> list[str]:
        """Return the instruction, the context and the question, without one that another holds already."""
        question = columns["question"]
        parts = []
        for name in ("instruction", "context"):
            part = columns.get(name)
            if name != self._data.answer_key and isinstance(part, str) and part.strip() not in question:
                parts.append(part)
        instruction = columns.get("instruction")
        if instruction in parts and question in str(instruction):
            return parts
        return [*parts, question]


def _as_text(cell: bytes, name: str, origin: str) -> str:
    """Impala and early Spark write Parquet's text as plain bytes."""
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise ConfigError(f"{origin}: `{name}` holds bytes that are not UTF-8. Save that column as text.") from None


def _set_default(columns: dict[str, Any], name: str, value: Any) -> None:
    """Give a column a value, unless it has one."""
    if value is not None and is_missing(columns.get(name)):
        columns[name] = value


def _get_dotted(columns: dict[str, Any], key: str) -> Any:
    """Return the value at a key such as `meta.gold`, or None."""
    value: Any = columns
    for part in key.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(part)
    return value


def parse_if_messages(cell: Any, origin: str) -> Any:
    """Return the messages that a cell holds as JSON, or as pandas writes them, and any other cell as it is."""
    if not isinstance(cell, str) or not _START_OF_MESSAGES.match(cell):
        return cell
    for parse in (json.loads, ast.literal_eval):  # The second reads literals, and runs nothing.
        try:
            messages = parse(cell)
        except (RecursionError, MemoryError):
            raise too_deep_error(origin) from None
        except (ValueError, SyntaxError, TypeError) as error:
            if "too many nested" in str(error):  # Python's parser stops at 200 levels.
                raise too_deep_error(origin) from None
            continue
        check_depth(messages, origin)
        return messages
    raise ConfigError(f"{origin} has a cell that begins as messages do, and cannot be read as them. Write it as JSON.")


def _is_history(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)


def _join_prompt(parts: list[str], history: Any) -> Any:
    """Return the parts as text or, after a history of [instruction, output], as the last of its messages."""
    text = "\n\n".join(parts)
    if not history or not _is_history(history):
        return text
    messages = []
    for instruction, output in history:
        messages.append({"role": "user", "content": instruction})
        messages.append({"role": "assistant", "content": output})
    messages.append({"role": "user", "content": text})
    return messages


def from_sharegpt(turn: Any, origin: str) -> Any:
    """Return a turn of `from` and `value` as a message, and anything else as it is."""
    if not isinstance(turn, dict) or not isinstance(turn.get("from"), str):
        return turn
    speaker = turn["from"].strip().lower()
    extras = {key: value for key, value in turn.items() if key not in ("from", "value")}  # such as its weight
    if speaker == "function_call":
        with contextlib.suppress(ValueError):  # A call that cannot be read is refused below.
            calls = [to_openai_form(call) for call in read_calls(turn.get("value"), origin)]
            return extras | {"role": "assistant", "content": "", "tool_calls": calls}
    role = _SHAREGPT_ALIASES.get(speaker, speaker)
    if role not in _SHAREGPT_ROLES:
        raise ConfigError(f"{origin} has a turn from `{speaker}` that cannot be read. Use human, gpt or system.")
    return extras | {"role": role, "content": turn.get("value")}
