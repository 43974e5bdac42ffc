"""Sentinels: strings that go through a chat template with a row's text, and so tell where that text has gone.

They are digits, which no template escapes, trims or changes the case of. Each is `STEM` and an eight-digit number.
The numbers 1 and 2 enclose a conversation's first segment, 3 and 4 its second, and so on. The number 0 is
`TOKEN_BREAK`, which keeps a special token that a row spells out from being tokenized as one.
"""

import re
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from trainers.data.chat.messages import Message, Messages, split_thinking
from trainers.data.chat.tool_calls import ToolCall, function_of, with_function

STEM = "7395028461730594826"
TOKEN_BREAK = f"{STEM}00000000"  # No token reaches across it. It is taken out when the text is tokenized.
IMAGE_MARK = re.compile(rf"({STEM}-\d+x\d+-)")  # It stands in a message for an image of that width and height.
_SENTINEL = re.compile(rf"{STEM}(?!00000000)(\d{{8}})")

# Templates look for directives, such as `<tool_response>` and `/no_think`, at the ends of a prompt.
_DIRECTIVE = r"(?:<[^<>\s]{1,30}>|/\w{0,10}think)"
_DIRECTIVE_CHARACTERS = 32  # the most that one has
_LEADING_DIRECTIVE = re.compile(rf"\s*{_DIRECTIVE}?\s*")
_TRAILING_DIRECTIVE = re.compile(rf"{_DIRECTIVE}\Z")

SegmentKind = Literal["text", "thinking", "call"]


class Segment(NamedTuple):
    """Where a message's text, its thinking or the name of one of its calls stands in the rendered text."""

    start: int
    end: int
    message: int  # its index
    kind: SegmentKind


class ExpectedSegment(NamedTuple):
    """A segment as it went into the template."""

    message: int  # its index
    kind: SegmentKind
    text: str


class SentinelMessages:
    """A copy of some messages, with a sentinel before and after each segment."""

    def __init__(self, messages: Messages, is_tight: bool) -> None:
        """Tight sentinels leave outside what a template may trim, or look for, at the ends of a text."""
        self._is_tight = is_tight
        self.expected: list[ExpectedSegment] = []
        self.messages = [self._wrap_message(message, index) for index, message in enumerate(messages)]

    def locate(self, rendered: str) -> tuple[str, list[Segment | None]]:
        """Return the text without its sentinels, and where each expected segment is in it, or None if it is lost."""
        parts = _SENTINEL.split(rendered)
        texts = parts[::2]
        numbers = parts[1::2]
        positions = defaultdict(list)  # by number, since a template may write a segment more than once
        position = 0
        for text, number in zip(texts, numbers, strict=False):
            position += len(text)
            positions[int(number)].append(position)

        segments: list[Segment | None] = []
        previous: Segment | None = None
        earliest_start = 0
        for index, expected in enumerate(self.expected):
            if previous and previous.message != expected.message:
                earliest_start = previous.start
            spans = list(zip(positions[2 * index + 1], positions[2 * index + 2], strict=False))
            if not spans:
                segments.append(None)
                continue
            # A call's name may head an earlier result too, if the row gives both calls one id.
            start, end = next((span for span in spans if span[0] >= earliest_start), spans[0])
            previous = Segment(start, end, expected.message, expected.kind)
            segments.append(previous)
        return "".join(texts), segments

    def _wrap_message(self, message: Message, index: int) -> Message:
        wrapped = dict(message)
        thinking = message.get("reasoning_content")
        if thinking and isinstance(thinking, str):
            wrapped["reasoning_content"] = self._wrap(thinking, index, "thinking", self._is_tight)

        content = message["content"]
        is_assistant = message["role"] == "assistant"
        if is_assistant and "</think>" in content:
            wrapped["content"] = self._wrap_between_think_tags(content, index)
        elif IMAGE_MARK.search(content):  # A template sees the text between images as parts of their own.
            parts = IMAGE_MARK.split(content)
            parts[::2] = [self._wrap(text, index, "text", is_tight=True) for text in parts[::2]]
            wrapped["content"] = "".join(parts)
        else:
            wrapped["content"] = self._wrap(content, index, "text", self._is_tight, has_directives=not is_assistant)

        if "tool_calls" in message:
            wrapped["tool_calls"] = [self._wrap_call(call, index) for call in message["tool_calls"]]
        return wrapped

    def _wrap_between_think_tags(self, content: str, index: int) -> str:
        """Wrap each stretch by itself, since templates take the text apart at the tags."""
        parts = re.split(r"(</?think>)", content)  # text, tag, text, ...
        thinking, _ = split_thinking(content)
        thinking_end = parts.index("</think>") if thinking else 0
        for number in range(0, len(parts), 2):
            kind: SegmentKind = "thinking" if number < thinking_end else "text"
            parts[number] = self._wrap(parts[number], index, kind, is_tight=True)
        return "".join(parts)

    def _wrap_call(self, call: ToolCall, index: int) -> ToolCall:
        name = self._wrap(function_of(call)["name"], index, "call", is_tight=False)
        return with_function(call, name=name)

    def _wrap(self, text: str, index: int, kind: SegmentKind, is_tight: bool, has_directives: bool = False) -> str:
        start, end = _tight_bounds(text, has_directives) if is_tight else (0, len(text))
        inner = text[start:end]
        if not inner.strip():  # With sentinels, a template would no longer take it for empty.
            return text
        number = 2 * len(self.expected) + 1
        self.expected.append(ExpectedSegment(index, kind, inner))
        return f"{text[:start]}{STEM}{number:08}{inner}{STEM}{number + 1:08}{text[end:]}"


def _tight_bounds(text: str, has_directives: bool) -> tuple[int, int]:
    """Return the span of the text within its outer whitespace and, if it may have them, its directives."""
    end = len(text.rstrip())
    if not has_directives:
        return len(text) - len(text.lstrip()), end
    leading = _LEADING_DIRECTIVE.match(text)
    assert leading  # It matches the empty string.
    trailing = _TRAILING_DIRECTIVE.search(text, max(0, end - _DIRECTIVE_CHARACTERS), end)
    if trailing:
        end = len(text[: trailing.start()].rstrip())
    return leading.end(), end


def image_mark(size: tuple[int, int]) -> str:
    return f"{STEM}-{size[0]}x{size[1]}-"


def size_in(mark: str) -> tuple[int, int]:
    width, height = mark.split("-")[1].split("x")
    return int(width), int(height)


def escape_tokens(value: Any, tokens: re.Pattern[str]) -> Any:
    """Return JSON with a TOKEN_BREAK inside each of the tokens that its strings spell, so that they stay text."""
    if isinstance(value, str):
        if STEM in value:
            raise ValueError(f"holds the number {STEM}, which the trainer uses as a mark")
        return tokens.sub(insert_break, value)
    if isinstance(value, dict):
        return {escape_tokens(key, tokens): escape_tokens(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_tokens(item, tokens) for item in value]
    return value


def insert_break(match: re.Match[str]) -> str:
    """Break a token after its opening punctuation, where most tokenizers would split the text anyway."""
    token = match[0]
    punctuation = re.match(r"\W+(?=\w)", token)
    cut = punctuation.end() if punctuation else 1
    return token[:cut] + TOKEN_BREAK + token[cut:]
