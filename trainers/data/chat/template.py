"""A chat template, and what small conversations reveal of it. No template needs generation tags."""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

import jinja2
import jinja2.meta

from trainers.data.chat.messages import THINKING_KEYS, Message, Messages
from trainers.data.chat.span_tokenizer import any_of

# What the probes say.
_SYSTEM, _ASKED, _THOUGHT, _REPLY, _NAME, _VALUE, _RESULT, _AGAIN = (f"86420{digit}97531" for digit in range(8))
_USER = {"role": "user", "content": _ASKED}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_USER_AGAIN = {"role": "user", "content": _AGAIN}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _TOOL, **_TOOL}]  # in OpenAI's form and in the flat one at once
_ARGUMENTS: list[dict[str, Any]] = [{"key": _VALUE}, {"key": 1}, {}]  # What all calls share is the template's.
_TAG = re.compile(r"</?\w+>")


@functools.lru_cache
def variables_of(source: str) -> frozenset[str]:
    """Return the variables that a template takes from outside."""
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", r"\1\2with", source)  # a tag of transformers' own
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    found = jinja2.meta.find_undeclared_variables(environment.parse(source))
    return frozenset(found - {"messages", "add_generation_prompt", "raise_exception", "strftime_now"})


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, variables: dict[str, Any]) -> None:
        self._tokenizer, self.source, self._variables = tokenizer, source, variables
        self.headers = functools.lru_cache(maxsize=64)(self._headers)
        self.frames = functools.lru_cache(maxsize=256)(self._frames)

    def render(self, messages: Messages, **options: Any) -> str:
        """Return the text. A template is a program, and can raise anything."""
        return self._apply(messages, self._wants_parts, options)

    def confirms(self, text: str, messages: Messages, is_prompt: bool) -> bool:
        """Return whether plain messages become that text. It takes a third of the time of `render`."""
        try:
            compiled, variables = self._compiled
            variables = variables | {"messages": messages, "add_generation_prompt": is_prompt}
            return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True))) == text
        except Exception:
            return False

    @functools.cached_property
    def _compiled(self) -> tuple[jinja2.Template, dict[str, Any]]:
        # The name is private. Without it `confirms` says no, which costs only time.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
        given = {"tools": None, "documents": None, **self._tokenizer.special_tokens_map, **self._variables}
        return compiled, {**compiled.globals, **given}

    def _apply(self, messages: Messages, as_parts: bool, options: dict[str, Any]) -> str:
        given = []
        for message in messages:
            if message.get("reasoning_content"):  # Templates differ in what they call it.
                message = message | dict.fromkeys(THINKING_KEYS, message["reasoning_content"])
            if as_parts and isinstance(message.get("content"), str):
                message = message | {"content": [{"type": "text", "text": message["content"]}]}
            given.append(message)
        settings = self._variables | options
        return self._tokenizer.apply_chat_template(given, chat_template=self.source, tokenize=False, **settings)

    def _probe(self, messages: Messages, system: str = _SYSTEM, as_parts: bool | None = None, **options: Any) -> str:
        """Return the text, or nothing if the template fails. Some need a system turn, and some refuse one."""
        as_parts = self._wants_parts if as_parts is None else as_parts
        for first in ([{"role": "system", "content": system}], []):
            try:
                return self._apply([*first, *messages], as_parts, options)
            except Exception:
                continue
        return ""

    def _after(self, word: str, messages: Messages, **options: Any) -> str:
        return self._probe(messages, **options).partition(word)[2]

    # The forms that it reads.

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Whether it reads content only as a list of parts, as those of some vision models do."""
        return _ASKED not in self._probe([_USER], as_parts=False) and _ASKED in self._probe([_USER], as_parts=True)

    @functools.cached_property
    def wants_arguments_as_text(self) -> bool:
        arguments = _ARGUMENTS[0]
        shown = self._after(_ASKED, [_USER, _call(arguments)])
        if _VALUE in shown and repr(arguments) not in shown:
            return False
        return json.dumps(arguments) in self._probe([_USER, _call(json.dumps(arguments))])

    @functools.cached_property
    def wants_thinking_apart(self) -> bool:
        """Whether it shows `reasoning_content`, and would drop a <think> block in the content or add a second."""
        inline = self._after(_ASKED, [_USER, _ASSISTANT | {"content": f"<think>{_THOUGHT}</think>{_REPLY}"}])
        if _THOUGHT in inline and inline.count("</think>") <= 1:
            return False
        return _THOUGHT in self._probe([_USER, _ASSISTANT | {"reasoning_content": _THOUGHT}])

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._probe([_USER], tools=PROBE_TOOLS)

    @functools.cached_property
    def other_roles(self) -> dict[str, str]:
        """The usual names of the roles that only some templates have, and this one has not."""
        known = self.source + "".join(self._tokenizer.get_added_vocab())
        usual = {"developer": "system", "observation": "tool", "ipython": "tool"}
        return {role: name for role, name in usual.items() if not re.search(rf"""['"|]{role}['"|]""", known)}

    # Its own tokens.

    @functools.cached_property
    def _dialogue(self) -> str:
        return self._probe([_USER, _ASSISTANT, _USER_AGAIN, _ASSISTANT])

    @functools.cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """Those that open and close the turns of a plain conversation."""
        return any_of(self._tokens_in(self._dialogue))

    @functools.cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """All that it writes, but for tags such as <tool_call> that are no special tokens: prompts speak of those."""
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        written = self._tokens_in(self.source + self._probe(self.probe_round(0)))
        return any_of(
            [*self._tokens_in(self._dialogue), *(t for t in written if t in special or not _TAG.fullmatch(t))]
        )

    def _tokens_in(self, text: str) -> list[str]:
        tokenizer = self._tokenizer
        found = [token for token in tokenizer.get_added_vocab() if token in text and "think" not in token.lower()]
        found += filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        return [token for token in found if len(token.strip()) > 1 and not token.strip().isalnum()]

    def is_rendered(self, text: str) -> bool:
        """Return whether a prompt has been through the template already: it begins as a conversation does."""
        opening, closing = self._opening, self.headers("user")[0].strip()
        if opening.strip() and closing and text.startswith(opening) and closing in text:
            return True
        first = self.turn_tokens.match(text)
        if not first or self.after_reply[1].lstrip().startswith(first[0]):
            return False
        is_bos = first[0] == self._tokenizer.bos_token and self._dialogue.count(first[0]) <= 1
        return is_bos or bool(self.turn_tokens.search(text, first.end()))

    @functools.cached_property
    def _opening(self) -> str:
        try:
            return self.render([_USER]).partition(_ASKED)[0]
        except Exception:
            return ""

    @functools.cached_property
    def bos(self) -> str:
        """The BOS that it begins with, if it does."""
        bos = self._tokenizer.bos_token or ""
        return bos if self._dialogue.startswith(bos) else ""

    # What it writes around the assistant's turns.

    @functools.cached_property
    def after_reply(self) -> tuple[str, str]:
        """What follows the assistant's words in the last turn, and in an earlier one."""
        earlier = self._after(_REPLY, [_USER, _ASSISTANT, _USER_AGAIN])
        return self._after(_REPLY, [_USER, _ASSISTANT]), earlier.partition(_AGAIN)[0]

    @functools.cached_property
    def after_calls(self) -> str:
        """What a turn of calls ends with, whether or not a result follows."""
        endings = []
        for variant in range(len(_ARGUMENTS)):
            user, call, result = self.probe_round(variant)
            last = self._after(_ASKED, [user, call]).partition(_NAME)[2]
            earlier = self._after(_ASKED, [user, call, result]).partition(_NAME)[2]
            endings.append(_whole_tags(_common_prefix([last, earlier or last])))
        return _common_suffix(endings).rstrip()

    def _headers(self, role: str | None, system: str = _SYSTEM) -> list[str]:
        """Return what may stand between a message of that role, or of any, and the assistant's own tokens.

        The first is what ends a prompt there. The others are what comes before a turn that does not begin so.
        """
        if role is None:
            closing = self._after(_ASKED, [_USER], system=system)
            return [header[len(_common_prefix([header, closing])) :] for header in self.headers("user", system)]
        word, openings = (
            (_RESULT, [self.probe_round(0), self.probe_round(1)]) if role == "tool" else (_ASKED, [[_USER]])
        )
        prompts = (self._after(word, opening, system=system, add_generation_prompt=True) for opening in openings)
        prompt = _common_suffix(prompts)
        if system != _SYSTEM:  # It can switch thinking off, and so change the prompt.
            return [prompt, *self.headers(role)[1:]]
        others = [re.split("</?think>", prompt)[0]]
        for rest in ([_ASSISTANT], [_ASSISTANT, _USER_AGAIN]):
            others.append(
                _common_suffix(self._after(word, opening + rest).rpartition(_REPLY)[0] for opening in openings)
            )
        return [prompt, *sorted(others, key=len, reverse=True)]

    def probe_round(self, variant: int) -> Messages:
        """Return a question, a call and its result."""
        arguments, identifier = _ARGUMENTS[variant], "abc"[variant] * 9
        call = _call(json.dumps(arguments) if self.wants_arguments_as_text else arguments, identifier)
        return [_USER, call, {"role": "tool", "content": _RESULT, "tool_call_id": identifier}]

    def _frames(self, roles: tuple[str, ...], is_prompt: bool) -> list[str] | None:
        """Return the texts around those of plain messages with these roles, if it shows each once and in order."""
        words = [f"{_ASKED}{index:08}" for index in range(len(roles))]
        try:
            messages = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
            parts = re.split(rf"({_ASKED}\d{{8}})", self.render(messages, add_generation_prompt=is_prompt))
        except Exception:
            return None
        return parts[::2] if parts[1::2] == words else None


def _call(arguments: Any, identifier: str = "a" * 9) -> Message:
    function = {"name": _NAME, "arguments": arguments}
    call = {"type": "function", "id": identifier, "function": function, **function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _common_prefix(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _common_suffix(texts: Iterable[str]) -> str:
    return _common_prefix([text[::-1] for text in texts if text])[::-1]


def _whole_tags(text: str) -> str:
    """Two different tags begin alike, so a common prefix can end inside one."""
    return re.sub(r"<[^<>\s]*$", "", text)
