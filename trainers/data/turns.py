"""Where the assistant speaks in a rendered conversation: from the end of its prompt to its closing token."""

import functools
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from trainers.config.errors import ConfigError
from trainers.data.chat import Chat
from trainers.data.marks import Kind
from trainers.data.messages import carries_loss
from trainers.data.rendering import Rendered, render_dialogue
from trainers.data.sources import Row
from trainers.data.tokens import Span, any_of


class _Run(NamedTuple):
    """Neighbouring pieces of one message. Some templates put a call's result between two runs of a turn."""

    message: int
    start: int
    end: int
    first: Kind | None = None  # An empty turn has no pieces, and lies somewhere before `start`.
    last: Kind | None = None


class Turns:
    def __init__(self, chat: Chat, stop_ids: Collection[int]) -> None:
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
            start = self._start(rendered, run, cursor)
            if start is None and place and messages[runs[place - 1].message]["role"] == "assistant":
                start = cursor  # The template makes one turn of both.
            is_last = place == len(runs) - 1
            limit = len(text) if is_last else runs[place + 1].start
            end, is_closed = self._end(rendered, run, run.end if run.first or start is None else start, limit)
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

    def _start(self, rendered: Rendered, run: _Run, cursor: int) -> int | None:
        """Return where the model takes over: after the header that stands between the cursor and the turn."""
        text, messages, template = rendered.text, rendered.messages, rendered.template
        before = messages[run.message - 1]["role"] if run.message else None
        roles = [before, None] if before in ("user", "tool") else [None]
        if run.first == "text" and text.endswith(template.headers(roles[0])[0] or "\0", cursor, run.start):
            return run.start
        system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        # An empty message leaves no piece to move the cursor, so the first header may be that of an earlier turn.
        follows_blank = run.first and before and not messages[run.message - 1]["content"].strip()
        search, choose = (text.rfind, max) if follows_blank else (text.find, min)
        for role in roles:
            headers = template.headers(role, *system)
            # Words that do not follow the prompt are trained by themselves. Thinking and calls need their opening.
            headers = [header for header in headers[: 1 if run.first == "text" else None] if header.strip()]
            found = [(search(header, cursor, run.start), header) for header in headers]
            found = [(position, header) for position, header in found if position >= 0]
            if found:
                position, header = choose(found, key=lambda pair: pair[0])
                return position + len(header)
        if run.first != "text":
            return None
        content = messages[run.message]["content"]
        blanks = content[: len(content) - len(content.lstrip())]  # which tight marks leave out
        is_shown = any(header and text.endswith(header + blanks, 0, run.start) for header in template.headers(roles[0]))
        return run.start - len(blanks) if is_shown else run.start

    def _end(self, rendered: Rendered, run: _Run, end: int, limit: int) -> tuple[int, bool]:
        """Return where a turn ends whose last piece ends at `end`, and whether the template closes it."""
        text, template = rendered.text, rendered.template
        if run.last == "text":
            closer = self.chat.tokens.next_added.match(text, end, limit)
            return (closer.end(), True) if closer else (end, False)
        ending = template.after_calls if run.last == "call" else ""
        position = text.rfind(ending, end, limit) if ending else -1
        if position < 0:
            closer = (self._last_closers if limit == len(text) else self._closers).search(text, end, limit)
            if closer:
                return closer.end(), True
            return (max(end, len(text.rstrip())) if limit == len(text) else end), False
        end = position + len(ending)
        closer = self._closers.search(text, position, limit)
        if closer and not text[end : closer.start()].strip():
            return closer.end(), True
        if self.closing_token:  # A call has a closing token of its own, as GPT-OSS's <|call|>.
            return end, True
        closer = self.chat.tokens.next_added.match(text, end, limit)  # As under GLM's, the next turn's opening ends it.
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
