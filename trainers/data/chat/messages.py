"""Messages as other tools write them, read into one form.

In that form each has a `role` and text as its `content`. An assistant's may also have `reasoning_content`,
`tool_calls`, and a `weight` of 0 if it carries no loss.
"""

import json
from decimal import Decimal
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.chat.tool_calls import read_calls
from trainers.data.row import is_missing

Message = dict[str, Any]
Messages = list[Message]

THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "train")  # of OpenAI, ms-swift, LLaMA-Factory and Axolotl
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function_response": "tool",
    "function": "tool",
    "tool_call": "tool_call",  # It becomes an assistant's message with `tool_calls`.
    "function_call": "tool_call",
}
_DELETE_WHITESPACE = str.maketrans("", "", " \t\r\n")


def is_chat(value: Any) -> bool:
    """Return whether a cell holds a list of messages."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and isinstance(item.get("role"), str) for item in value)


def is_plain(message: Message) -> bool:
    """Return whether a message is some text, with no thinking, and no further key but a weight."""
    content = message["content"]
    plain_key_count = 3 if "weight" in message else 2
    return len(message) == plain_key_count and bool(content.strip()) and "</think>" not in content


def carries_loss(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_messages(content: str | Messages, role: str) -> Messages:
    """Return text as one message of that role, and messages as they are."""
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def as_answer(cell: Any, origin: str) -> str | Messages | None:
    """Return the text or the messages that a cell holds, or None if it has neither."""
    if isinstance(cell, str):
        return cell
    if type(cell) in (int, float):  # This leaves out bool.
        return f"{Decimal(str(cell)):f}"  # 1e-07 is written out.
    return read_messages(cell, origin) if is_chat(cell) else None


def without_loss(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def without_thinking(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    thinking, answer = split_thinking(message["content"])
    return _without_thinking_keys(message) | {"content": answer.lstrip() if thinking else answer}


def split_thinking(content: str) -> tuple[str, str]:
    """Return the block of thinking that text begins with, tags and all, and the rest.

    The opening tag may be missing, since some templates write it into the prompt.
    """
    thinking, closing_tag, answer = content.partition("</think>")
    if not closing_tag or "<think>" in thinking.lstrip().removeprefix("<think>"):
        return "", content
    return thinking + closing_tag, answer


def without_whitespace(text: str) -> str:
    """Return text in a form for comparing, since templates and people are free to change its whitespace."""
    return text.translate(_DELETE_WHITESPACE)


def read_messages(items: Messages, origin: str) -> Messages:
    """Return a row's messages in the form that this module describes."""
    messages: Messages = []
    for number, item in enumerate(items, 1):
        try:
            message = _read_message(item, origin)
        except ValueError as error:
            raise ConfigError(f"{origin}: message {number} {error}") from None
        is_call = _role_of(item) == "tool_call"
        if is_call and messages and _is_same_turn(messages[-1], message):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _role_of(item: Message) -> str:
    """Return the usual name of a message's role. One that is not known is left to the template."""
    role = item["role"].strip()
    return _ROLES.get(role.lower(), role)


def _is_same_turn(previous: Message, call: Message) -> bool:
    """Return whether a call belongs to the assistant's words or calls before it."""
    return previous["role"] == "assistant" and carries_loss(previous) == carries_loss(call)


def _read_message(item: Message, origin: str) -> Message:
    """Return one message, or raise a ValueError whose text completes "message 3 ..."."""
    role = _role_of(item)
    message = {key: value for key, value in item.items() if not is_missing(value)}
    message["role"] = role
    if role == "tool_call":
        message |= {"role": "assistant", "tool_calls": message.pop("content", None), "content": ""}
    elif _is_list_of_parts(message.get("content")):
        message |= _read_parts(message["content"], origin)
    elif role == "tool" and not isinstance(message.get("content", ""), str):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if len(message) == 2 and isinstance(message.get("content"), str):  # Most messages are just a role and text.
        return message

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "tool_call" or calls not in (None, "", "[]"):
        message["tool_calls"] = read_calls(calls, origin)

    thinking = _find_thinking(message)
    if thinking:
        message = _without_thinking_keys(message) | {"reasoning_content": thinking}

    if thinking or "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise ValueError("has no text as its `content`. Correct the row.")

    if message["role"] == "assistant" and _has_zero_weight(message):
        message["weight"] = 0
    return message


def _find_thinking(message: Message) -> str | None:
    for key in THINKING_KEYS:
        thinking = message.get(key)
        if isinstance(thinking, str) and thinking.strip():
            return thinking
    return None


def _has_zero_weight(message: Message) -> bool:
    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise ValueError(f"has the weight {weights[0]!r}. A turn carries loss or not: write 1 or 0.")
    return not all(weights)


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_parts(parts: list[dict[str, Any]], origin: str) -> Message:
    """Return the keys of a message whose content is a list of parts, as OpenAI, Mistral and LLaMA-Factory write it."""
    text = ""
    thinking = ""
    calls = []
    for part in parts:
        kind = part["type"]
        value = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and isinstance(value, str):
            text += value
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            thinking += value
        elif kind == "tool_call":
            calls += read_calls(value, origin)
        else:
            raise ValueError(f"has a part of type `{kind}`, and only text can be trained on. Remove such rows.")

    message: Message = {"content": text}
    if thinking:
        message["reasoning_content"] = thinking
    if calls:
        message["tool_calls"] = calls
    return message


def _without_thinking_keys(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in THINKING_KEYS}
