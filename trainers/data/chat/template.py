"""A chat template, and what rendering small probe conversations reveals of it. No template needs generation tags."""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2
import jinja2.meta

from trainers.data.chat.messages import THINKING_KEYS, Message, Messages
from trainers.data.chat.sentinels import IMAGE_MARK, size_in
from trainers.data.chat.span_tokenizer import any_of
from trainers.data.images.image import ImageTokens

# The texts of the probes. They are digits, which no template changes or writes itself.
_SYSTEM_PROMPT = "86420097531"
_QUESTION = "86420197531"
_THINKING = "86420297531"
_REPLY = "86420397531"
_TOOL_NAME = "86420497531"
_ARGUMENT = "86420597531"
_TOOL_RESULT = "86420697531"
_FOLLOW_UP = "86420797531"

_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_USER_AGAIN = {"role": "user", "content": _FOLLOW_UP}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"name": _TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _TOOL, **_TOOL}]  # in OpenAI's form and in the flat one at once
# Calls with these arguments differ as much as they can, so what their texts share is the template's own.
_PROBE_ARGUMENTS: list[dict[str, Any]] = [{"key": _ARGUMENT}, {"key": 1}, {}]

_USUAL_ROLES = {"developer": "system", "observation": "tool", "ipython": "tool"}
_XML_TAG = re.compile(r"</?\w+>")


@functools.lru_cache
def variables_of(source: str) -> frozenset[str]:
    """Return the variables that a template takes from outside."""
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", r"\1\2with", source)  # Jinja lacks this tag of transformers'.
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    undeclared = jinja2.meta.find_undeclared_variables(environment.parse(source))
    return frozenset(undeclared - {"messages", "add_generation_prompt", "raise_exception", "strftime_now"})


class ReplyEndings(NamedTuple):
    """What a template writes after the assistant's words."""

    last_turn: str
    earlier_turn: str  # up to the words of the user's next turn


class ChatTemplate:
    """A Jinja template with its variables set. Each of its properties is probed once, when it is first asked for."""

    def __init__(
        self, tokenizer: Any, source: str, variables: dict[str, Any], image_tokens: ImageTokens | None = None
    ) -> None:
        self.source = source
        self._image_tokens = image_tokens
        self._tokenizer = tokenizer
        self._variables = variables
        # These caches are the instance's own, so that they go when it does.
        self.headers = functools.lru_cache(maxsize=64)(self._probe_headers)
        self.scaffold = functools.lru_cache(maxsize=256)(self._probe_scaffold)

    # Rendering.

    def render(self, messages: Messages, **options: Any) -> str:
        """Return the conversation as text. A template is a program, and can raise anything."""
        return self._apply(messages, self._wants_parts, options)

    def renders_as(self, text: str, messages: Messages, is_prompt: bool) -> bool:
        """Return whether plain messages become that text. It takes a third of the time of `render`."""
        try:
            compiled, variables = self._compiled
            variables = variables | {"messages": messages, "add_generation_prompt": is_prompt}
            context = compiled.new_context(variables, shared=True)
            return "".join(compiled.root_render_func(context)) == text
        except Exception:
            return False

    @functools.cached_property
    def _compiled(self) -> tuple[jinja2.Template, dict[str, Any]]:
        """The compiled template, and the variables that transformers would call it with."""
        # The name is private. Without it `renders_as` says no, which costs only time.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
        defaults = {"tools": None, "documents": None}
        return compiled, {**compiled.globals, **defaults, **self._tokenizer.special_tokens_map, **self._variables}

    def _apply(self, messages: Messages, as_parts: bool, options: dict[str, Any]) -> str:
        conversation = []
        sizes: list[tuple[int, int]] = []
        for message in messages:
            if message.get("reasoning_content"):  # Templates differ in what they call it.
                message = message | dict.fromkeys(THINKING_KEYS, message["reasoning_content"])
            content = message.get("content")
            if isinstance(content, str) and (as_parts or IMAGE_MARK.search(content)):
                message = message | {"content": _as_parts(content)}
                sizes += map(size_in, IMAGE_MARK.findall(content))
            conversation.append(message)
        settings = self._variables | options
        text = self._tokenizer.apply_chat_template(conversation, chat_template=self.source, tokenize=False, **settings)
        return self._with_expansions(text, sizes) if sizes else text

    def _with_expansions(self, text: str, sizes: list[tuple[int, int]]) -> str:
        assert self._image_tokens
        first, *rest = text.split(self._image_tokens.placeholder)
        if len(rest) != len(sizes):
            raise ValueError(f"it writes {self._image_tokens.placeholder} {len(rest)} times for {len(sizes)} images")
        return first + "".join(
            self._image_tokens.expand(size).text + after for size, after in zip(sizes, rest, strict=True)
        )

    # Probing.

    def _probe(
        self, messages: Messages, system: str = _SYSTEM_PROMPT, as_parts: bool | None = None, **options: Any
    ) -> str:
        """Return the conversation as text, or nothing if the template fails on it."""
        if as_parts is None:
            as_parts = self._wants_parts
        with_system_turn = [{"role": "system", "content": system}, *messages]
        for conversation in (with_system_turn, messages):  # Some templates need a system turn, and some refuse one.
            try:
                return self._apply(conversation, as_parts, options)
            except Exception:
                continue
        return ""

    def _text_after(self, word: str, messages: Messages, **options: Any) -> str:
        """Return what follows one of the probes' texts in the rendered conversation."""
        return self._probe(messages, **options).partition(word)[2]

    def tool_use_probe(self, variant: int) -> Messages:
        """Return a question, a call and its result. The variants differ in the call's arguments and id."""
        arguments = _PROBE_ARGUMENTS[variant]
        call_id = "abc"[variant] * 9  # Mistral's templates take no other length.
        call = _call_message(json.dumps(arguments) if self.wants_arguments_as_text else arguments, call_id)
        return [_USER, call, {"role": "tool", "content": _TOOL_RESULT, "tool_call_id": call_id}]

    @functools.cached_property
    def _two_exchanges(self) -> str:
        return self._probe([_USER, _ASSISTANT, _USER_AGAIN, _ASSISTANT])

    # The form in which it reads messages.

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Whether it reads content only as a list of parts, as those of some vision models do."""
        if _QUESTION in self._probe([_USER], as_parts=False):
            return False
        return _QUESTION in self._probe([_USER], as_parts=True)

    @functools.cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text, since it would drop a dict or write it as Python does."""
        arguments = _PROBE_ARGUMENTS[0]
        from_dict = self._text_after(_QUESTION, [_USER, _call_message(arguments)])
        if _ARGUMENT in from_dict and repr(arguments) not in from_dict:
            return False
        as_text = json.dumps(arguments)
        return as_text in self._probe([_USER, _call_message(as_text)])

    @functools.cached_property
    def wants_thinking_apart(self) -> bool:
        """Whether it shows `reasoning_content`, and would drop a <think> block in the content or add a second."""
        inline_reply = _ASSISTANT | {"content": f"<think>{_THINKING}</think>{_REPLY}"}
        from_inline = self._text_after(_QUESTION, [_USER, inline_reply])
        if _THINKING in from_inline and from_inline.count("</think>") <= 1:
            return False
        return _THINKING in self._probe([_USER, _ASSISTANT | {"reasoning_content": _THINKING}])

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _TOOL_NAME in self._probe([_USER], tools=PROBE_TOOLS)

    @functools.cached_property
    def role_replacements(self) -> dict[str, str]:
        """The usual role for each of those that only some templates know, and this one does not."""
        known = self.source + "".join(self._tokenizer.get_added_vocab())
        return {role: usual for role, usual in _USUAL_ROLES.items() if not re.search(rf"""['"|]{role}['"|]""", known)}

    # Its own tokens.

    @functools.cached_property
    def bos(self) -> str:
        """The BOS that it begins with, or nothing if it does not."""
        bos = self._tokenizer.bos_token or ""
        return bos if self._two_exchanges.startswith(bos) else ""

    @functools.cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """A pattern of the tokens that open and close the turns of a plain conversation."""
        return any_of(self._special_tokens_in(self._two_exchanges))

    @functools.cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """A pattern of all the tokens that it writes.

        Tags such as <tool_call> are left out unless they are special tokens, since prompts speak of those.
        """
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        tokens = self._special_tokens_in(self._two_exchanges)
        for token in self._special_tokens_in(self.source + self._probe(self.tool_use_probe(0))):
            if token in special or not _XML_TAG.fullmatch(token):
                tokens.append(token)
        if self._image_tokens:
            tokens += [self._image_tokens.placeholder, self._image_tokens.token]
        return any_of(tokens)

    def _special_tokens_in(self, text: str) -> list[str]:
        """Return the added tokens in the text, with the BOS, the EOS and the padding, but for ordinary words."""
        tokenizer = self._tokenizer
        tokens = [token for token in tokenizer.get_added_vocab() if token in text and "think" not in token.lower()]
        tokens += filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        return [token for token in tokens if len(token.strip()) > 1 and not token.strip().isalnum()]

    def is_rendered(self, text: str) -> bool:
        """Return whether a prompt has been through the template already: it begins as a conversation does."""
        opening = self._opening
        generation_prompt = self.headers("user")[0].strip()
        if opening.strip() and generation_prompt and text.startswith(opening) and generation_prompt in text:
            return True

        first_token = self.turn_tokens.match(text)
        if not first_token:
            return False
        closes_turn = self.reply_endings.earlier_turn.lstrip().startswith(first_token[0])
        if closes_turn:
            return False
        is_bos = first_token[0] == self._tokenizer.bos_token and self._two_exchanges.count(first_token[0]) <= 1
        return is_bos or bool(self.turn_tokens.search(text, first_token.end()))

    @functools.cached_property
    def _opening(self) -> str:
        """What it writes before the user's first words, in a conversation with no system turn."""
        try:
            return self.render([_USER]).partition(_QUESTION)[0]
        except Exception:
            return ""

    # What it writes around the assistant's turns.

    @functools.cached_property
    def reply_endings(self) -> ReplyEndings:
        before_follow_up = self._text_after(_REPLY, [_USER, _ASSISTANT, _USER_AGAIN]).partition(_FOLLOW_UP)[0]
        return ReplyEndings(last_turn=self._text_after(_REPLY, [_USER, _ASSISTANT]), earlier_turn=before_follow_up)

    @functools.cached_property
    def calls_ending(self) -> str:
        """What a turn of calls ends with, whatever their arguments, and whether or not a result follows."""
        endings = []
        for variant in range(len(_PROBE_ARGUMENTS)):
            question, call, result = self.tool_use_probe(variant)
            as_last_turn = self._text_after(_QUESTION, [question, call]).partition(_TOOL_NAME)[2]
            before_result = self._text_after(_QUESTION, [question, call, result]).partition(_TOOL_NAME)[2]
            ending = _common_prefix([as_last_turn, before_result or as_last_turn])
            endings.append(_without_partial_tag(ending))
        return _common_suffix(endings).rstrip()

    def _probe_headers(self, role: str | None, system: str = _SYSTEM_PROMPT) -> list[str]:
        """Return what may stand between the words of a "user" or a "tool" and the assistant's own tokens.

        The first header is the one that ends a prompt there. The others, longest first, come before turns that do not
        begin so. With None as the role, they are without the closing of the turn before, and so may follow any.
        """
        if role is None:
            closing = self._text_after(_QUESTION, [_USER], system=system)
            return [header.removeprefix(_common_prefix([header, closing])) for header in self.headers("user", system)]

        if role == "tool":
            last_words = _TOOL_RESULT
            histories = [self.tool_use_probe(0), self.tool_use_probe(1)]
        else:
            last_words = _QUESTION
            histories = [[_USER]]
        generation_prompt = _common_suffix(
            self._text_after(last_words, history, system=system, add_generation_prompt=True) for history in histories
        )
        if system != _SYSTEM_PROMPT:  # A row's own can switch thinking off, which changes only the prompt.
            return [generation_prompt, *self.headers(role)[1:]]

        before_thinking = re.split("</?think>", generation_prompt)[0]
        others = [before_thinking]
        for continuation in ([_ASSISTANT], [_ASSISTANT, _USER_AGAIN]):
            texts = [self._text_after(last_words, history + continuation) for history in histories]
            others.append(_common_suffix(text.rpartition(_REPLY)[0] for text in texts))
        return [generation_prompt, *sorted(others, key=len, reverse=True)]

    def _probe_scaffold(self, roles: tuple[str, ...], is_prompt: bool) -> list[str] | None:
        """Return what it writes before, between and after plain messages of these roles.

        Return None unless it shows each of them once, and in order.
        """
        contents = [f"{_QUESTION}{index:08}" for index in range(len(roles))]
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        try:
            text = self.render(messages, add_generation_prompt=is_prompt)
        except Exception:
            return None
        parts = re.split(rf"({_QUESTION}\d{{8}})", text)  # scaffold, content, scaffold, ...
        return parts[::2] if parts[1::2] == contents else None


def _as_parts(content: str) -> list[dict[str, str]]:
    texts = [text for text in IMAGE_MARK.split(content) if text] or [content]
    return [{"type": "image"} if IMAGE_MARK.fullmatch(text) else {"type": "text", "text": text} for text in texts]


def _call_message(arguments: Any, call_id: str = "a" * 9) -> Message:
    function = {"name": _TOOL_NAME, "arguments": arguments}
    call = {"type": "function", "id": call_id, "function": function, **function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _common_prefix(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _common_suffix(texts: Iterable[str]) -> str:
    """Return the suffix that the texts share. Empty ones, as of probes that failed, are left out."""
    return _common_prefix([text[::-1] for text in texts if text])[::-1]


def _without_partial_tag(text: str) -> str:
    """Remove a tag that a common prefix ends inside of, as it does where two different tags begin alike."""
    return re.sub(r"<[^<>\s]*$", "", text)
