"""The ids between two of the model's turns, as the chat template would write them.

The real history is never rendered again, since templates drop earlier thinking and would change the sampled ids. A
stand-in takes the place of the model's turn, and what the template writes after it is kept.
"""

import json
from collections.abc import Sequence

import numpy as np

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter, apply_template, read_tools, read_variables
from trainers.data.chat.messages import Message, Messages
from trainers.data.chat.rendering import render_dialogue
from trainers.data.chat.sentinels import STEM, insert_break
from trainers.data.chat.span_tokenizer import any_of
from trainers.data.chat.template import PROBE_TOOLS
from trainers.data.chat.turns import TurnFinder
from trainers.data.row import Row
from trainers.rollout.agents.parsing import TurnParser
from trainers.rollout.transcript import Transcript

_MARK = f"{STEM}00000001"  # It ends the stand-in. Others' text has a break in every STEM.
_CUT = " [...]"
_FIX = "data.chat_template=chatml_tools, and teach the model that form by SFT first"


class Framing:
    """How a run's template writes calls and what follows them, and how the model's own calls are read."""

    def __init__(self, chat: ChatFormatter, stop_ids: frozenset[int]) -> None:
        self.chat = chat
        self._turns = TurnFinder(chat, stop_ids)
        tokenizer = chat.tokenizer
        # Words and runs of spaces may be added tokens too, and those open nothing.
        tokens = {token: number for token, number in tokenizer.get_added_vocab().items() if _is_markup(token)}
        self._markup = any_of([*tokens, STEM])
        self._markup_ids = set(tokens.values()) - {tokenizer.unk_token_id}

    @property
    def call_closing_token(self) -> str | None:
        """The token with which the model hands over to its tools."""
        return self._turns.call_closing_token

    def choose_parser(self, transcript: Transcript, has_tools: bool = True) -> TurnParser:
        """Return a parser that reads the calls which the template writes. Raise ConfigError if there is none."""
        if not has_tools:
            return TurnParser(self.chat.tokenizer, transcript, uses_response_template=False)
        template = self.chat.template_for({}, has_tools=True)
        if not (template.shows_tools and self.call_closing_token):
            raise ConfigError(f"The chat template does not show tools, their calls and their results. Set {_FIX}.")
        row = Row({"tools": PROBE_TOOLS}, "a call")
        rendered = render_dialogue(self.chat, template.tool_use_probe(0), row)
        text, spans = self._turns.assistant_spans(rendered, row.origin)
        ids, in_turn = self.chat.tokens.encode(text[: spans[0][1]], row.origin, spans[:1])
        context_length = int(in_turn.argmax())

        tokenizer = self.chat.tokenizer
        parsers = [TurnParser(tokenizer, transcript, uses_response_template=False)]
        if getattr(tokenizer, "response_template", None):
            parsers.insert(0, TurnParser(tokenizer, transcript, uses_response_template=True))
        for parser in parsers:
            _, calls = parser.parse(np.array(ids[:context_length]), ids[context_length:], PROBE_TOOLS)
            if [call.name for call in calls] == [PROBE_TOOLS[0]["name"]]:
                return parser
        raise ConfigError(
            "The chat template writes calls in another form than <tool_call> with JSON, and the tokenizer has no "
            "`response_template` that reads them. Save the tokenizer with one, as TRL's `add_response_schema` adds it. "
            f"Or set {_FIX}."
        )

    def cut(self, text: str, max_tokens: int) -> tuple[str, bool]:
        """Return a result within the limit, and whether it has been cut."""
        ids = self._encode(self._escape(text))
        if len(ids) <= max_tokens:
            return text, False
        return self.chat.tokenizer.decode(ids[:max_tokens]) + _CUT, True

    def after_turn(self, last_id: int, call_names: Sequence[str], messages: Messages, row: Row) -> list[int]:
        """Return the ids from the end of a turn, through the messages, to where the model goes on.

        The turn has ended with `last_id`, and made these calls. This raises ConfigError if the template fails.
        """
        messages = [self._as_text(message) for message in messages]
        try:
            text = self._render_after(call_names, messages, row)
        except ConfigError:
            if len(call_names) <= 1:
                raise
            text = self._render_after(call_names[:1], messages, row)  # Some templates allow one call in a turn.
        if call_names:
            _, closing, rest = text.partition(self.call_closing_token or _MARK)
            text = closing + rest
        if not text:
            raise ConfigError(
                "The chat template does not show what follows the model's turn. Check data.chat_template."
            )
        ids = self._encode(text)
        if last_id in ids[:2] and last_id in self._markup_ids:  # The model has closed its turn as the template would.
            return ids[ids.index(last_id) + 1 :]
        return ids

    def _render_after(self, call_names: Sequence[str], messages: Messages, row: Row) -> str:
        tools = read_tools(row)
        template = self.chat.template_for(read_variables(row), bool(tools), has_calls=bool(call_names))
        arguments = {"key": _MARK}
        calls = []
        for index, name in enumerate(call_names):
            function = {
                "name": self._escape(name),
                "arguments": json.dumps(arguments) if template.wants_arguments_as_text else arguments,
            }
            calls.append({"type": "function", "id": _call_id(index), "function": function, **function})
        stand_in = {"content": "", "tool_calls": calls} if calls else {"content": _MARK}

        conversation: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", **stand_in}]
        results = 0
        for message in messages:
            if message["role"] == "tool" and calls:
                call = calls[min(results, len(calls) - 1)]
                message = message | {"name": call["name"], "tool_call_id": call["id"]}
                results += 1
            conversation.append(message | {"role": template.role_replacements.get(message["role"], message["role"])})
        conversation = self.chat.with_system_prompt(conversation, row)
        text = apply_template(template, conversation, tools, row.origin, add_generation_prompt=True)
        _, mark, after = text.rpartition(_MARK)
        return after if mark else ""

    def _as_text(self, message: Message) -> Message:
        """Return the message in a form that can neither close its turn nor open another."""
        content = self._escape(message["content"])
        ids = self._encode(content)
        if not self._markup_ids.isdisjoint(ids):  # A normalizer has made one of other characters.
            content = self._escape(self.chat.tokenizer.decode([one for one in ids if one not in self._markup_ids]))
        return {"role": message["role"], "content": content}

    def _escape(self, text: str) -> str:
        return self._markup.sub(insert_break, text)

    def _encode(self, text: str) -> list[int]:
        ids, _ = self.chat.tokens.encode(text, "a tool's result")
        return ids


def _is_markup(token: str) -> bool:
    return len(token.strip()) > 1 and not token.strip().isalnum()


def _call_id(index: int) -> str:
    return f"call{index:05}"  # Mistral's templates take no other length.
