"""Tool calls and tool schemas, which come flat or, in OpenAI's form, nested under `function`."""

from typing import Any

from trainers.data.row import parse_if_json

ToolCall = dict[str, Any]


def read_calls(value: Any, origin: str) -> list[ToolCall]:
    """Return one call or several, which may be JSON text, as a list. Raise ValueError for anything else."""
    parsed = parse_if_json(value, origin)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(map(_is_call, calls)):
        raise ValueError('has a call that cannot be read. Write it as {"name": ..., "arguments": {...}}.')
    return calls


def function_of(call: ToolCall) -> dict[str, Any]:
    """Return the part of a call or a tool that has its name."""
    return call["function"] if _is_nested(call) else call


def with_function(call: ToolCall, **changes: Any) -> ToolCall:
    """Return a copy of the call with another name or other arguments, in the form that it has."""
    if _is_nested(call):
        return call | {"function": call["function"] | changes}
    return call | changes


def to_openai_form(call: ToolCall) -> ToolCall:
    """Return a call or a tool in the nested form."""
    nested: ToolCall = {"type": "function"}
    if _is_nested(call):
        return nested | call
    if "id" in call:
        nested["id"] = call["id"]
    nested["function"] = {key: value for key, value in call.items() if key not in ("type", "id")}
    return nested


def _is_nested(call: ToolCall) -> bool:
    return isinstance(call.get("function"), dict)


def _is_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(function_of(value).get("name"), str)
