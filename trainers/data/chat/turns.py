"""Where the assistant speaks in a rendered conversation: from the end of its prompt to its closing token."""

import functools
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.messages import carries_loss
from trainers.data.chat.rendering import Rendered, render_dialogue
from trainers.data.chat.sentinels import Kind
from trainers.data.chat.span_tokenizer import Span, any_of
from trainers.data.row import Row


class _Run(NamedTuple):
    """Neighbouring pieces of one message. Some templates put a call's result between two runs of a turn."""

    message: int
    start: int
    end: int
    first: Kind | None = None  # An empty turn has no pieces, and lies somewhere before `start`.
    last: Kind | None = None


class TurnFinder:
    def __init__(self, chat: ChatFormatter, stop_ids: Collection[int]) -> None:
        self.chat, self.stop_ids = chat, stop_ids

    @functools.cached_property
    def closing_token(self) -> str | None:
        """The special token that the template puts after an assistant's words."""
        return self._first_token(self.chat.template_for({}).after_reply[0])

    @functools.cached_property
    def call_closing_token(self) -> str | None:
        """The special token with which the model hands over to a tool, such as GPT-OSS's <|call|>."""
        template, row = self.chat.template_for({}, has_calls=True), Row({}, "a call")
        try:
            text, spans = self.assistant_spans(render_dialogue(self.chat, template.probe_round(0), row), row.origin)
        except ConfigError:
            return None
        found = re.search(rf"({template.control_tokens.pattern})\Z", text[: spans[0][1]])
        return found[0] if found else None

    @functools.cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """Those that the model stops at already."""
        tokenizer = self.chat.tokenizer
        return tuple(filter(None, [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))]))

    def assistant_spans(self, rendered: Rendered, origin: str) -> tuple[str, list[Span]]:
        """Return the text to train on, and the spans of it that carry loss."""
        text, messages, runs = rendered.text, rendered.messages, _runs(rendered)
        spans: list[Span] = []
        cursor = 0
        for place, run in enumerate(runs):
            message = messages[run.message]
            if message["role"] != "assistant":
                cursor = run.end
                continue
            start = _start(rendered, run, cursor)
            if start is None and place and messages[runs[place - 1].message]["role"] == "assistant":
                start = cursor  # The template makes one turn of both.
            is_last = place == len(runs) - 1
            limit = len(text) if is_last else runs[place + 1].start
            words_end = start if start is not None and run.first is None else run.end  # An empty turn has none.
            end, is_closed = self._end(rendered, run, words_end, limit)
            cursor = run.end if run.last == "text" else end  # The token that closes it may begin the next header.
            if not carries_loss(message):
                continue
            if start is None:
                raise ConfigError(
                    f"{origin}: the chat template does not show where message {run.message + 1} begins. Check the "
                    "order of the roles, and data.chat_template."
                )
            if is_last and not is_closed and run.message == len(messages) - 1:  # The model must still learn to stop.
                text = text[:end] + (self.chat.tokenizer.eos_token or "")
                end = len(text)
            spans.append((max(start, spans[-1][1] if spans else 0), end))
        return text, spans

    def _end(self, rendered: Rendered, run: _Run, end: int, limit: int) -> tuple[int, bool]:
        """Return where a turn ends whose last piece ends at `end`, and whether the template closes it."""
        text = rendered.text
        if run.last == "text":
            return self._with_next_token(text, end, limit)
        ending = rendered.template.after_calls if run.last == "call" else ""
        position = text.rfind(ending, end, limit) if ending else -1
        if position >= 0:
            return self._after_calls(text, position, position + len(ending), limit)
        is_last = limit == len(text)
        closer = (self._last_closers if is_last else self._closers).search(text, end, limit)
        if closer:
            return closer.end(), True
        return (max(end, len(text.rstrip())) if is_last else end), False

    def _after_calls(self, text: str, start: int, end: int, limit: int) -> tuple[int, bool]:
        """Return the same for a turn of calls, given where the template's ending for those stands."""
        closer = self._closers.search(text, start, limit)
        if closer and not text[end : closer.start()].strip():
            return closer.end(), True
        if self.closing_token:  # A call has a closing token of its own, as GPT-OSS's <|call|>.
            return end, True
        return self._with_next_token(text, end, limit)  # As under GLM's, the next turn's opening ends it.

    def _with_next_token(self, text: str, end: int, limit: int) -> tuple[int, bool]:
        closer = self.chat.tokens.next_added.match(text, end, limit)
        return (closer.end(), True) if closer else (end, False)

    @functools.cached_property
    def _last_closers(self) -> re.Pattern[str]:
        return any_of([self.closing_token, *self.stop_tokens])

    @functools.cached_property
    def _closers(self) -> re.Pattern[str]:
        earlier = self._first_token(self.chat.template_for({}).after_reply[1])
        return any_of([self.closing_token, earlier, *self.stop_tokens])

    def _first_token(self, text: str) -> str | None:
        found = self.chat.tokens.next_added.match(text)
        return found[1] if found else None


def _start(rendered: Rendered, run: _Run, cursor: int) -> int | None:
    """Return where the model takes over: after the header that stands between the cursor and the turn."""
    text, messages, template = rendered.text, rendered.messages, rendered.template
    before = messages[run.message - 1]["role"] if run.message else None
    role = before if before in ("user", "tool") else None  # Headers are known after these, and after any.
    usual = template.headers(role)
    if run.first == "text" and usual[0] and text.endswith(usual[0], cursor, run.start):
        return run.start
    start = _after_header(rendered, run, cursor, role) if role else None
    if start is None:
        start = _after_header(rendered, run, cursor, None)
    if start is not None or run.first != "text":
        return start
    content = messages[run.message]["content"]
    blanks = content[: len(content) - len(content.lstrip())]  # which tight marks leave out
    is_shown = any(header and text.endswith(header + blanks, 0, run.start) for header in usual)
    return run.start - len(blanks) if is_shown else run.start


def _after_header(rendered: Rendered, run: _Run, cursor: int, role: str | None) -> int | None:
    """Search between the cursor and the turn for a header that may follow a message of that role."""
    text, messages = rendered.text, rendered.messages
    system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    headers = rendered.template.headers(role, *system)
    if run.first == "text":  # Words that do not follow the prompt train by themselves. Calls need their opening.
        headers = headers[:1]
    # An empty message leaves no piece to move the cursor, so the first header may be that of an earlier turn.
    follows_blank = run.first and run.message and not messages[run.message - 1]["content"].strip()
    search, choose = (text.rfind, max) if follows_blank else (text.find, min)
    ends: dict[int, int] = {}  # by where they start
    for header in headers:
        position = search(header, cursor, run.start) if header.strip() else -1
        if position >= 0:
            ends.setdefault(position, position + len(header))
    return ends[choose(ends)] if ends else None


def _runs(rendered: Rendered) -> list[_Run]:
    shown = {piece.message for piece in rendered.pieces}
    empty = [i for i, message in enumerate(rendered.messages) if i not in shown and message["role"] == "assistant"]
    empty.reverse()
    runs = []
    for index, group in itertools.groupby(rendered.pieces, lambda piece: piece.message):
        pieces = list(group)
        start = pieces[0].start
        while empty and empty[-1] < index:
            runs.append(_Run(empty.pop(), start, start))
        runs.append(_Run(index, start, pieces[-1].end, pieces[0].kind, pieces[-1].kind))
    size = len(rendered.text)
    return runs + [_Run(index, size, size) for index in reversed(empty)]
