"""The rule for rows, in SFT and RL alike: a row trains as it reads.

Every message, call and known column shows in the rendered text, and only the assistant's words carry loss, or the
row is refused. The tokens that open and close a turn come from the template alone.

A template drops in silence what it does not know. So a conversation is rendered once more with marks around its
pieces, which tell whether each shows, and where. turns.py puts the loss on the assistant's, and columns.py looks for
the row's other columns in the messages.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter, apply, tools_of, variables_in
from trainers.data.chat.messages import (
    Message,
    Messages,
    carries_loss,
    from_json,
    function_of,
    is_plain,
    nested,
    split_thinking,
    squeezed,
    with_function,
    without_loss,
)
from trainers.data.chat.sentinels import BREAK, Marked, Piece, Wanted, escape_tokens
from trainers.data.chat.template import ChatTemplate
from trainers.data.row import Row

_MOST_FRAMED = 64  # messages, since longer conversations rarely have the same roles


@dataclass(frozen=True)
class Rendered:
    text: str  # with a BREAK in each of the template's tokens that the row spells
    messages: Messages  # as the template got them
    pieces: list[Piece]  # in the order of the text
    template: ChatTemplate


def render_dialogue(chat: ChatFormatter, messages: Messages, row: Row) -> Rendered:
    """Return a conversation to imitate, and where its pieces are."""
    return _render(chat, messages, row, {})


def render_prompt(chat: ChatFormatter, messages: Messages, row: Row) -> str:
    """Return the text for the model to go on from: a new turn, or the last one if that is the assistant's."""
    is_begun = messages[-1]["role"] == "assistant"
    history = [without_loss(message) for message in messages[:-1]]
    option = "continue_final_message" if is_begun else "add_generation_prompt"
    return _render(chat, [*history, messages[-1]], row, {option: True}).text


def as_it_is(chat: ChatFormatter, prompt: str, row: Row) -> str | None:
    """Return the text of a prompt that gets no template, because there is none or it has been through one."""
    system, bos = chat.system_for(row), chat.tokenizer.bos_token
    has_tools = bool(tools_of(row))
    if chat.template is None:
        if has_tools:
            raise _hidden(row, "the row's `tools`", "Remove them")
        chat.check_variables(variables_in(row), row.origin)
        start = bos if bos and prompt.startswith(bos) else ""
        return f"{start}{system}\n\n{prompt.removeprefix(start)}" if system else prompt
    template = chat.template_for({})
    if not template.is_rendered(prompt):
        return None
    names = [str(function_of(tool).get("name", "")) for tool in tools_of(row)]
    if not all(text.strip() in prompt for text in [system or "", *names]):
        raise ConfigError(
            f"{row.origin}: the prompt has been through the chat template already, so no system prompt or tool can be "
            "added. Leave out data.system_prompt and the columns `system` and `tools`, or give the prompt as messages."
        )
    return prompt if prompt.startswith(template.bos) else template.bos + prompt


def _render(chat: ChatFormatter, messages: Messages, row: Row, options: dict[str, bool]) -> Rendered:
    tools, variables = tools_of(row), variables_in(row)
    has_calls = any("tool_calls" in message for message in messages)
    chat.check_variables(variables, row.origin)
    template = chat.template_for({}, bool(tools), has_calls)
    try:
        if tools or variables:
            tools, variables = escape_tokens([tools, variables], template.control_tokens)
            template = chat.template_for(variables, bool(tools), has_calls)
        messages = [_fitted(message, template, row.origin) for message in chat.with_system(messages, row)]
    except ValueError as error:
        raise ConfigError(f"{row.origin} {error}. Correct the row.") from None
    if tools and not template.shows_tools:
        raise _hidden(row, "the row's `tools`", "Remove the rows that have tools")
    try:
        return _checked(template, messages, tools, row, options)
    except ConfigError:
        if not (tools or has_calls):
            raise
    # Many templates read tools and calls only in OpenAI's form.
    messages = [m | {"tool_calls": list(map(nested, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
    return _checked(template, messages, list(map(nested, tools)), row, options)


def _fitted(message: Message, template: ChatTemplate, origin: str) -> Message:
    """Return the message in the form that the template reads, and with none of the template's tokens."""
    role, content = template.other_roles.get(message["role"], message["role"]), message["content"]
    rest = {key: value for key, value in message.items() if key not in ("role", "content")}
    if "tool_calls" in rest:
        rest["tool_calls"] = [_with_arguments(call, template, origin) for call in rest["tool_calls"]]
    if role == "assistant":
        thinking, answer = split_thinking(content)
        if thinking and not rest.get("reasoning_content") and template.wants_thinking_apart:
            content, rest["reasoning_content"] = answer.lstrip(), re.sub("</?think>", "", thinking).strip()
    # The assistant may write a call or its thinking with the template's tokens.
    content = escape_tokens(content, template.turn_tokens if role == "assistant" else template.control_tokens)
    return {"role": role, "content": content, **escape_tokens(rest, template.control_tokens)}


def _with_arguments(call: dict[str, Any], template: ChatTemplate, origin: str) -> dict[str, Any]:
    function = function_of(call)
    written = function.get("arguments", function.get("parameters")) or {}
    if template.wants_arguments_as_text:
        arguments = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False, default=str)
    else:
        arguments = from_json(written, origin)
    return with_function(call, arguments=arguments)


def _checked(
    template: ChatTemplate, messages: Messages, tools: list[Any], row: Row, options: dict[str, bool]
) -> Rendered:
    """Render the messages, and find their pieces: in known frames where that can be done, since marks take longer."""
    framed = None if tools else _in_frames(template, messages, options)
    if framed and template.confirms(framed.text, messages, bool(options)):
        return framed
    text = apply(template, messages, tools, row.origin, **options)
    if framed and framed.text == text:
        return framed
    names = [function_of(tool).get("name", "") for tool in tools]
    if not all(name in text for name in names if _is_word(name)):
        raise _hidden(row, "all of the row's `tools`", "Correct them")

    for is_tight in (False, True):  # until the marks change nothing else
        marked = Marked(messages, is_tight)
        unmarked, found = marked.read(apply(template, marked.messages, tools, row.origin, **options))
        if unmarked == text:
            break
    pairs = list(zip(marked.wanted, found, strict=True))
    pairs.sort(key=lambda pair: not carries_loss(messages[pair[0].message]))  # A lost call explains its lost result.
    for wanted, piece in pairs:
        shown = unmarked[piece.start : piece.end] if piece else None
        _check_piece(wanted, shown, messages[wanted.message], row)
    if unmarked != text and not options:  # A prompt has no loss to place.
        raise ConfigError(
            f"{row.origin}: the chat template rewrites the row's text, so the assistant's turns cannot be found in it. "
            "Check data.chat_template."
        )
    pieces = sorted(filter(None, found))
    _check_arguments(messages, pieces, unmarked, row)
    return Rendered(text, messages, pieces, template)


def _in_frames(template: ChatTemplate, messages: Messages, options: dict[str, bool]) -> Rendered | None:
    """Return a guess that saves the marks: plain messages stand where others of their roles do."""
    if "continue_final_message" in options or len(messages) > _MOST_FRAMED or not all(map(is_plain, messages)):
        return None
    frames = template.frames(tuple(message["role"] for message in messages), bool(options))
    if frames is None:
        return None
    pieces, parts, position = [], [], 0
    for index, message in enumerate(messages):
        start = position + len(frames[index])
        position = start + len(message["content"])
        pieces.append(Piece(start, position, index, "text"))
        parts += [frames[index], message["content"]]
    return Rendered("".join(parts) + frames[-1], messages, pieces, template)


def _check_piece(wanted: Wanted, shown: str | None, message: Message, row: Row) -> None:
    if shown is not None:
        is_shortened = shown != wanted.text and len(squeezed(shown)) < len(squeezed(wanted.text))
        if not (is_shortened and carries_loss(message)):
            return
    which, quote = f"message {wanted.message + 1}", repr(wanted.text.strip().replace(BREAK, "")[:40])
    if wanted.kind == "call":
        raise _hidden(row, f"the call of {quote} in {which}", "Remove such rows")
    if wanted.kind == "text" and "tool_calls" in message:
        raise _hidden(row, f"the text beside the calls of {which} ({quote})", "Remove that text")
    if wanted.kind == "text":
        raise _hidden(row, f"{which} ({quote}, from `{message['role']:.40}`)", "Correct its role")
    if carries_loss(message):  # Earlier thinking is left out of a prompt at inference too.
        raise ConfigError(
            f"{row.origin}: the chat template does not show the thinking of {which} ({quote}). Set "
            "data.drop_thinking=true to train without it, or data.chat_template to one that shows it. If it shows only "
            'the last turn\'s, make a row for each turn, with "weight": 0 on the turns before.'
        )


def _check_arguments(messages: Messages, pieces: list[Piece], text: str, row: Row) -> None:
    """Look for each call's arguments between the pieces before and after its name."""
    calls = {index: iter(message["tool_calls"]) for index, message in enumerate(messages) if "tool_calls" in message}
    for place, piece in enumerate(pieces):
        if piece.kind != "call":
            continue
        function = function_of(next(calls[piece.message]))
        start = pieces[place - 1].end if place else 0
        end = pieces[place + 1].start if place + 1 < len(pieces) else len(text)
        arguments = function["arguments"]
        if isinstance(arguments, dict):
            expected = [key for key, value in arguments.items() if _is_word(key) and value is not None]
        else:
            expected = [arguments.strip()] if isinstance(arguments, str) else []
        if not all(word in text[start:end] for word in expected):
            what = f"the arguments of `{function['name']:.60}` in message {piece.message + 1}"
            raise _hidden(row, what, "Write them as a JSON object")


def _hidden(row: Row, what: str, fix: str) -> ConfigError:
    return ConfigError(
        f"{row.origin}: the chat template does not show {what}. {fix}, or set data.chat_template to one that does."
    )


def _is_word(name: Any) -> bool:
    """Return whether it is written the same however a template quotes it."""
    return isinstance(name, str) and name.isascii() and name.isidentifier()
