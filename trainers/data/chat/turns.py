"""Where the assistant speaks in a rendered conversation: from the end of its header to its closing token."""

import functools
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import carries_loss
from trainers.data.chat.rendering import RenderedChat, render_dialogue
from trainers.data.chat.sentinels import SegmentKind
from trainers.data.chat.span_tokenizer import Span, any_of
from trainers.data.row import Row


class _Turn(NamedTuple):
    """Consecutive segments of one message. Some templates put a call's result between two turns of one message.

    An empty message has no segments, and so no kinds. It lies somewhere before `start`.
    """

    message: int  # its index
    start: int  # of its first segment
    end: int  # of its last segment
    first_kind: SegmentKind | None = None
    last_kind: SegmentKind | None = None


class TurnFinder:
    """Finds the assistant's turns under a run's template, and the tokens that close them."""

    def __init__(self, chat: ChatFormatter, stop_ids: Collection[int]) -> None:
        self.chat = chat
        self.stop_ids = stop_ids

    @functools.cached_property
    def closing_token(self) -> str | None:
        """The special token that the template puts after an assistant's words."""
        return self._leading_token(self.chat.template_for({}).reply_endings.last_turn)

    @functools.cached_property
    def call_closing_token(self) -> str | None:
        """The special token with which the model hands over to a tool, such as GPT-OSS's <|call|>."""
        template = self.chat.template_for({}, has_calls=True)
        row = Row({}, "a call")
        try:
            rendered = render_dialogue(self.chat, template.tool_use_probe(0), row)
            text, spans = self.assistant_spans(rendered, row.origin)
        except ConfigError:
            return None
        _, call_end = spans[0]
        token = re.search(rf"({template.control_tokens.pattern})\Z", text[:call_end])
        return token[0] if token else None

    @functools.cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that the model stops at already."""
        tokenizer = self.chat.tokenizer
        tokens = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))]
        return tuple(token for token in tokens if token)

    def assistant_spans(self, rendered: RenderedChat, origin: str) -> tuple[str, list[Span]]:
        """Return the text to train on, and the spans of it that carry loss."""
        text = rendered.text
        messages = rendered.messages
        turns = _group_into_turns(rendered)
        spans: list[Span] = []
        cursor = 0  # The next turn's header lies after it.
        for index, turn in enumerate(turns):
            message = messages[turn.message]
            if message["role"] != "assistant":
                cursor = turn.end
                continue

            start = _find_start(rendered, turn, cursor)
            if start is None and index > 0 and messages[turns[index - 1].message]["role"] == "assistant":
                start = cursor  # The template makes one turn of both.

            is_last = index == len(turns) - 1
            limit = len(text) if is_last else turns[index + 1].start
            is_empty = turn.first_kind is None
            words_end = start if is_empty and start is not None else turn.end
            end, is_closed = self._find_end(rendered, turn, words_end, limit)
            cursor = turn.end if turn.last_kind == "text" else end  # The closing token may begin the next header.

            if not carries_loss(message):
                continue
            if start is None:
                raise ConfigError(
                    f"{origin}: the chat template does not show where message {turn.message + 1} begins. Check the "
                    "order of the roles, and data.chat_template."
                )
            if is_last and not is_closed and turn.message == len(messages) - 1:  # The model must still learn to stop.
                text = text[:end] + (self.chat.tokenizer.eos_token or "")
                end = len(text)
            previous_end = spans[-1][1] if spans else 0
            spans.append((max(start, previous_end), end))
        return text, spans

    def _find_end(self, rendered: RenderedChat, turn: _Turn, words_end: int, limit: int) -> tuple[int, bool]:
        """Return where a turn ends, between `words_end` and `limit`, and whether the template closes it."""
        text = rendered.text
        if turn.last_kind == "text":
            return self._include_next_token(text, words_end, limit)

        if turn.last_kind == "call":
            ending = rendered.template.calls_ending
            ending_start = text.rfind(ending, words_end, limit) if ending else -1
            if ending_start >= 0:
                return self._find_end_of_calls(text, ending_start, ending_start + len(ending), limit)

        is_last = limit == len(text)
        closing_tokens = self._last_closing_tokens if is_last else self._any_closing_tokens
        closing = closing_tokens.search(text, words_end, limit)
        if closing:
            return closing.end(), True
        if is_last:
            return max(words_end, len(text.rstrip())), False
        return words_end, False

    def _find_end_of_calls(self, text: str, ending_start: int, ending_end: int, limit: int) -> tuple[int, bool]:
        """Do as `_find_end` does for a turn of calls, given where the template's ending for those stands."""
        closing = self._any_closing_tokens.search(text, ending_start, limit)
        if closing and not text[ending_end : closing.start()].strip():
            return closing.end(), True
        if self.closing_token:  # A call has a closing token of its own, as GPT-OSS's <|call|>.
            return ending_end, True
        return self._include_next_token(text, ending_end, limit)  # As under GLM's, the next turn's opening ends it.

    def _include_next_token(self, text: str, end: int, limit: int) -> tuple[int, bool]:
        """Move `end` past the special token that follows it, and return also whether there is one."""
        token = self.chat.tokens.next_added_token.match(text, end, limit)
        if token:
            return token.end(), True
        return end, False

    @functools.cached_property
    def _last_closing_tokens(self) -> re.Pattern[str]:
        return any_of([self.closing_token, *self.stop_tokens])

    @functools.cached_property
    def _any_closing_tokens(self) -> re.Pattern[str]:
        closes_earlier_turn = self._leading_token(self.chat.template_for({}).reply_endings.earlier_turn)
        return any_of([self.closing_token, closes_earlier_turn, *self.stop_tokens])

    def _leading_token(self, text: str) -> str | None:
        token = self.chat.tokens.next_added_token.match(text)
        return token[1] if token else None


def _group_into_turns(rendered: RenderedChat) -> list[_Turn]:
    """Return the turns in the order of the text, with one for each empty message of the assistant's too."""
    shown = {segment.message for segment in rendered.segments}
    empty_replies = [
        index
        for index, message in enumerate(rendered.messages)
        if index not in shown and message["role"] == "assistant"
    ]
    turns = []
    for index, group in itertools.groupby(rendered.segments, key=lambda segment: segment.message):
        segments = list(group)
        first = segments[0]
        last = segments[-1]
        while empty_replies and empty_replies[0] < index:
            turns.append(_Turn(empty_replies.pop(0), first.start, first.start))
        turns.append(_Turn(index, first.start, last.end, first.kind, last.kind))
    for index in empty_replies:
        turns.append(_Turn(index, len(rendered.text), len(rendered.text)))
    return turns


def _find_start(rendered: RenderedChat, turn: _Turn, cursor: int) -> int | None:
    """Return where the model takes over: after the header that stands between the cursor and the turn."""
    text = rendered.text
    previous_role = rendered.messages[turn.message - 1]["role"] if turn.message > 0 else None
    role = previous_role if previous_role in ("user", "tool") else None  # Headers are known after these, and after any.
    headers = rendered.template.headers(role)
    generation_prompt = headers[0]
    if turn.first_kind == "text" and generation_prompt and text.endswith(generation_prompt, cursor, turn.start):
        return turn.start

    start = _find_header_end(rendered, turn, cursor, role) if role else None
    if start is None:
        start = _find_header_end(rendered, turn, cursor, role=None)
    if start is not None or turn.first_kind != "text":
        return start

    # The turn begins with its own words, and with their leading whitespace, which tight sentinels leave out.
    content = rendered.messages[turn.message]["content"]
    whitespace = content[: len(content) - len(content.lstrip())]
    shows_whitespace = any(header and text.endswith(header + whitespace, 0, turn.start) for header in headers)
    return turn.start - len(whitespace) if shows_whitespace else turn.start


def _find_header_end(rendered: RenderedChat, turn: _Turn, cursor: int, role: str | None) -> int | None:
    """Search between the cursor and the turn for a header that may follow a message of that role."""
    messages = rendered.messages
    if messages[0]["role"] == "system":
        headers = rendered.template.headers(role, messages[0]["content"])
    else:
        headers = rendered.template.headers(role)
    if turn.first_kind == "text":  # Words that do not follow the prompt train by themselves. Calls need their opening.
        headers = headers[:1]

    # An empty message leaves no segment to move the cursor, so the first header may be that of an earlier turn.
    follows_empty_message = turn.message > 0 and not messages[turn.message - 1]["content"].strip()
    takes_last = follows_empty_message and turn.first_kind is not None
    find = rendered.text.rfind if takes_last else rendered.text.find

    end_by_start: dict[int, int] = {}
    for header in headers:
        start = find(header, cursor, turn.start) if header.strip() else -1
        if start >= 0:
            end_by_start.setdefault(start, start + len(header))
    if not end_by_start:
        return None
    return end_by_start[max(end_by_start) if takes_last else min(end_by_start)]
