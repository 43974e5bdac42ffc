"""Messages as other tools write them, read into one form.

In that form each has a `role` and text as its `content`. An assistant's may also have `reasoning_content`,
`tool_calls`, and a `weight` of 0 if it carries no loss.
"""

import json
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.readers.limits import check_depth, too_deep

Message = dict[str, Any]
Messages = list[Message]

THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "train")  # of OpenAI, ms-swift, LLaMA-Factory and Axolotl
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model"], "assistant"),
    **dict.fromkeys(["tool", "tool_response", "function_response", "function"], "tool"),
    **dict.fromkeys(["tool_call", "function_call"], "tool_call"),
    "system": "system",
}
_BLANKS = dict.fromkeys(map(ord, " \t\r\n"))


def is_chat(content: Any) -> bool:
    if not (isinstance(content, list) and content):
        return False
    return all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in content)


def is_gap(value: Any) -> bool:
    """Return whether a value is missing. pandas writes NaN for that."""
    return value is None or (isinstance(value, float) and value != value)


def is_plain(message: Message) -> bool:
    """Return whether it is some text, with no thinking and no other key but a weight."""
    content = message["content"]
    return len(message) - ("weight" in message) == 2 and bool(content.strip()) and "</think>" not in content


def carries_loss(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_messages(content: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def read_messages(written: Messages, origin: str) -> Messages:
    messages: Messages = []
    for number, item in enumerate(written, 1):
        try:
            message = _read(item, origin)
        except ValueError as error:
            raise ConfigError(f"{origin}: message {number} {error}") from None
        is_call = _ROLES.get(item["role"].lower()) == "tool_call"
        before = messages[-1] if messages else None
        if is_call and before and before["role"] == "assistant" and carries_loss(before) == carries_loss(message):
            # The assistant's words and the calls that follow them are one turn.
            before["tool_calls"] = before.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _read(item: Message, origin: str) -> Message:
    message = {key: value for key, value in item.items() if not is_gap(value)}
    role = message["role"] = _ROLES.get(item["role"].lower(), item["role"])
    if role == "tool_call":
        message |= {"role": "assistant", "tool_calls": message.pop("content", None), "content": ""}
    elif _has_parts(message.get("content")):
        message |= _from_parts(message, origin)
    elif role == "tool" and not isinstance(message.get("content", ""), str):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "tool_call" or calls not in (None, "", "[]"):
        message["tool_calls"] = read_calls(calls, origin)
    thoughts = [key for key in THINKING_KEYS if isinstance(message.get(key), str) and message[key].strip()]
    if thoughts:
        thinking = message[thoughts[0]]
        message = _without(message, THINKING_KEYS) | {"reasoning_content": thinking}
    if thoughts or "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise ValueError("has no text as its `content`. Correct the row.")
    if message["role"] != "assistant":
        return message

    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise ValueError(f"has the weight {weights[0]!r}. A turn carries loss or not: write 1 or 0.")
    return message if all(weights) else message | {"weight": 0}


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _from_parts(message: Message, origin: str) -> Message:
    """Read content that is a list of parts, as OpenAI's API, Mistral's and LLaMA-Factory have it."""
    texts, thoughts, calls = [], [], []
    for part in message["content"]:
        kind = part["type"]
        value = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and isinstance(value, str):
            texts.append(value)
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call":
            calls += read_calls(value, origin)
        else:
            raise ValueError(f"has a part of type `{kind}`, and only text can be trained on. Remove such rows.")
    found = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"content": "".join(texts)} | {key: value for key, value in found.items() if value}


def read_calls(written: Any, origin: str) -> list[dict[str, Any]]:
    """Return one call or several, which may be JSON text, as a list. Raise ValueError for anything else."""
    parsed = from_json(written, origin)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(
        isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls
    ):
        raise ValueError('has a call that cannot be read. Write it as {"name": ..., "arguments": {...}}.')
    return calls


def from_json(value: Any, origin: str) -> Any:
    """Return what JSON text holds, and any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise too_deep(origin) from None
    check_depth(parsed, origin)
    return parsed


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a call or a tool that has its name. OpenAI nests that, and others do not."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | changes if function is call else call | {"function": function | changes}


def nested(call: dict[str, Any]) -> dict[str, Any]:
    """Return a call or a tool in OpenAI's form."""
    if function_of(call) is not call:
        return {"type": "function"} | call
    own = {"id": call["id"]} if "id" in call else {}
    return {"type": "function", **own, "function": _without(call, ("type", "id"))}


def split_thinking(content: str) -> tuple[str, str]:
    """Return the block of thinking that text begins with, tags and all, and the rest.

    The opening tag may be missing, since some templates write it into the prompt.
    """
    thinking, tag, answer = content.partition("</think>")
    if not tag or "<think>" in thinking.lstrip().removeprefix("<think>"):
        return "", content
    return thinking + tag, answer


def squeezed(text: str) -> str:
    """Return text without its blanks, which templates and people are free to change."""
    return text.translate(_BLANKS)


def without_loss(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def without_thinking(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    thinking, answer = split_thinking(message["content"])
    return _without(message, THINKING_KEYS) | {"content": answer.lstrip() if thinking else answer}


def _without(mapping: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
