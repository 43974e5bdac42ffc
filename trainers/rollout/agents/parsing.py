"""From the ids of a turn to the assistant's message, with the calls in it."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainers.config.errors import ConfigError, brief
from trainers.data.chat.messages import THINKING_KEYS, Message, split_thinking
from trainers.data.chat.tool_calls import function_of
from trainers.data.readers.limits import check_depth
from trainers.rollout.agents.hosted import Schema
from trainers.rollout.transcript import Transcript

_OPEN = "<tool_call>"
_CLOSE = "</tool_call>"
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, and no tokenizer or client takes it.
_HOW = 'Write it as {"name": ..., "arguments": {...}}.'
# Within the same tags, Qwen3-Coder and its successors write a function's name and parameters as tags too.
_FUNCTION_TAG = re.compile(r"\s*<function=([^\n<>]+)>")
_PARAMETER_TAG = re.compile(r"([^\n<>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    """What the model has asked for, or why that cannot be read."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None  # A sentence for the model.

    @classmethod
    def malformed(cls, reason: str) -> "Call":
        return cls("", {}, f"The call cannot be read: {reason}")

    def fault(self, tools: Collection[str | None]) -> str | None:
        """Return a clause on why none of these tools can take the call, if none can."""
        if self.error:
            return "the model wrote a call that cannot be read"
        if self.name not in tools:
            return f"the model called {self.name!r:.80}, which is none of its tools"
        return None


class ParsedTurn(NamedTuple):
    message: Message  # A malformed call stays in its content.
    calls: list[Call]


@dataclass(frozen=True)
class TurnParser:
    """Reads turns by the tokenizer's response template, or else in the common form of <tool_call> tags."""

    tokenizer: Any
    transcript: Transcript
    uses_response_template: bool

    def parse(self, context: np.ndarray, turn: Sequence[int], tools: list[Schema]) -> ParsedTurn:
        """`context` has the ids before the turn. With no `tools`, nothing is taken for a call."""
        text = self.transcript.turn(turn)
        if self.uses_response_template:
            try:
                return self._parse_by_template(context, turn, tools)
            except Exception as error:  # Each of its parsers has errors of its own.
                return ParsedTurn(_message(text), [Call.malformed(ascii(brief(error)))] if tools else [])
        if not tools:
            return ParsedTurn(_message(text), [])

        thinking, answer = split_thinking(text)  # To think of a call is not to make it.
        content, *blocks = answer.split(_OPEN)
        calls = []
        for block in blocks:
            body, is_closed, after = block.partition(_CLOSE)
            call = _read_block(body, tools) if is_closed else Call.malformed(f"it does not end with {_CLOSE}.")
            content += (_OPEN + block) if call.error else after
            calls.append(call)
        if calls:
            content = content.rstrip()
        return ParsedTurn(_message(thinking + content, calls), calls)

    def _parse_by_template(self, context: np.ndarray, turn: Sequence[int], tools: list[Schema]) -> ParsedTurn:
        options = {"tools": tools} if tools else {}
        parsed = self.tokenizer.parse_response(list(turn), prefix=context.tolist(), **options)
        calls = [_read_call(function_of(call)) for call in parsed.get("tool_calls") or ()]
        if calls and not tools:
            return ParsedTurn(_message(self.transcript.turn(turn)), [])
        thinking = {key: parsed[key] for key in THINKING_KEYS if parsed.get(key)}
        return ParsedTurn(_message(parsed.get("content") or "", calls) | thinking, calls)


def _message(content: str, calls: Sequence[Call] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls if not call.error]
    if functions:
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _read_block(body: str, tools: list[Schema]) -> Call:
    function_tag = _FUNCTION_TAG.match(body)
    if function_tag:
        return _read_call({"name": function_tag[1], "arguments": _read_parameters(body, function_tag[1], tools)})
    try:
        return _read_call(json.loads(body, strict=False))  # Models write line breaks into strings, as in code.
    except (ValueError, RecursionError):
        return Call.malformed(f"it is not valid JSON. {_HOW}")


def _read_parameters(body: str, name: str, tools: list[Schema]) -> dict[str, Any]:
    """Tags hold all values as text, so only the schema tells "7" from 7."""
    functions = [function_of(tool) for tool in tools]
    schemas = [function.get("parameters") or {} for function in functions if function.get("name") == name]
    properties = schemas[0].get("properties", {}) if schemas else {}
    arguments = {}
    for part in body.split("<parameter=")[1:]:
        tag = _PARAMETER_TAG.match(part)
        if not tag:
            continue
        key, text = tag.groups()
        if properties.get(key, {}).get("type", "string") == "string":
            arguments[key] = text
        elif text in ("True", "False"):  # as Python spells them
            arguments[key] = text == "True"
        else:
            arguments[key] = _json_or_text(text)
    return arguments


def _read_call(call: Any) -> Call:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return Call.malformed(f"it has no name. {_HOW}")
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _json_or_text(arguments)
    if not isinstance(arguments, dict | None):
        return Call.malformed(f"its arguments are not an object. {_HOW}")
    try:
        check_depth(arguments, "a call")  # Deeper ones could not be pickled for the tool, or written into the dump.
    except ConfigError:
        return Call.malformed("its arguments are nested too deeply.")
    if _HALF_CHARACTER.search(json.dumps([call["name"], arguments], ensure_ascii=False, default=str)):
        return Call.malformed("it has an escape for half a character.")
    return Call(call["name"], arguments or {})


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
