"""Marks that go through a chat template with a row's text, and so tell where each piece of it has gone.

They are digits, which no template escapes, trims or changes the case of.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from trainers.data.chat.messages import Message, Messages, function_of, split_thinking, with_function

STEM = "7395028461730594826"
BREAK = f"{STEM}00000000"  # No token reaches across it. It is taken out when the text is tokenized.
_MARK = re.compile(rf"{STEM}(?!00000000)(\d{{8}})")
_SPACES = re.compile(r"\s*")
# Templates look for these at the ends of a prompt, as for `<tool_response>` and `/no_think`.
_SWITCH = r"(?:<[^<>\s]{1,30}>|/\w{0,10}think)"
_FIRST_SWITCH, _LAST_SWITCH = re.compile(rf"\s*{_SWITCH}?\s*"), re.compile(rf"{_SWITCH}\Z")

Kind = Literal["text", "thinking", "call"]


class Piece(NamedTuple):
    """Where a message's text, its thinking or the name of one of its calls stands in the rendered text."""

    start: int
    end: int
    message: int  # its index
    kind: Kind


@dataclass(frozen=True)
class Wanted:
    """A piece that was marked."""

    message: int
    kind: Kind
    text: str


class Marked:
    """Messages with a numbered mark before and after each piece."""

    def __init__(self, messages: Messages, is_tight: bool) -> None:
        """Tight marks leave out what a template may trim or look for at the ends of a text."""
        self._is_tight = is_tight
        self.wanted: list[Wanted] = []
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def read(self, rendered: str) -> tuple[str, list[Piece | None]]:
        """Return the text without the marks, and for each wanted piece its place there, if it has one."""
        parts = _MARK.split(rendered)
        places = defaultdict(list)
        position = 0
        for text, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(text)
            places[int(number)].append(position)
        pieces: list[Piece | None] = []
        last, earliest = None, 0
        for number, wanted in enumerate(self.wanted):
            if last and last.message != wanted.message:
                earliest = last.start
            spans = list(zip(places[2 * number + 1], places[2 * number + 2], strict=False))
            if not spans:
                pieces.append(None)
                continue
            # A call's name may head an earlier result too, if the row gives both calls one id.
            start, end = next((span for span in spans if span[0] >= earliest), spans[0])
            last = Piece(start, end, wanted.message, wanted.kind)
            pieces.append(last)
        return "".join(parts[::2]), pieces

    def _message(self, index: int, message: Message) -> Message:
        is_assistant, content = message["role"] == "assistant", message["content"]
        marked = dict(message)
        if message.get("reasoning_content") and isinstance(message["reasoning_content"], str):
            marked["reasoning_content"] = self._wrap(message["reasoning_content"], index, "thinking", self._is_tight)
        if is_assistant and "</think>" in content:  # Templates take the text apart at the tags.
            parts = re.split(r"(</?think>)", content)
            answer = parts.index("</think>") if split_thinking(content)[0] else 0
            for place in range(0, len(parts), 2):
                parts[place] = self._wrap(parts[place], index, "thinking" if place < answer else "text", True)
            marked["content"] = "".join(parts)
        else:
            marked["content"] = self._wrap(content, index, "text", self._is_tight, has_switches=not is_assistant)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return marked

    def _call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        return with_function(call, name=self._wrap(function_of(call)["name"], index, "call", False))

    def _wrap(self, text: str, index: int, kind: Kind, is_tight: bool, has_switches: bool = False) -> str:
        start, end = _core(text, has_switches) if is_tight else (0, len(text))
        core = text[start:end]
        if not core.strip():  # A mark would make it count as text.
            return text
        self.wanted.append(Wanted(index, kind, core))
        number = 2 * len(self.wanted)
        return f"{text[:start]}{STEM}{number - 1:08}{core}{STEM}{number:08}{text[end:]}"


def _core(text: str, has_switches: bool) -> tuple[int, int]:
    first = (_FIRST_SWITCH if has_switches else _SPACES).match(text)
    assert first
    end = len(text.rstrip())
    last = _LAST_SWITCH.search(text, max(0, end - 32), end) if has_switches else None
    return first.end(), len(text[: last.start()].rstrip()) if last else end


def escape_tokens(value: Any, tokens: re.Pattern[str]) -> Any:
    """Return JSON with a BREAK inside each of the tokens that its strings spell, so that they stay text."""
    if isinstance(value, str):
        if STEM in value:
            raise ValueError(f"holds the number {STEM}, which the trainer uses as a mark")
        return tokens.sub(_break, value)
    if isinstance(value, dict):
        return {escape_tokens(key, tokens): escape_tokens(item, tokens) for key, item in value.items()}
    return [escape_tokens(item, tokens) for item in value] if isinstance(value, list) else value


def _break(found: re.Match[str]) -> str:
    """Break after the opening punctuation, where most tokenizers would split the text anyway."""
    token = found[0]
    opening = re.match(r"\W+(?=\w)", token)
    cut = opening.end() if opening else 1
    return token[:cut] + BREAK + token[cut:]
