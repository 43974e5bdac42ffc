"""The rule for rows, in SFT and RL alike: a row trains as it reads.

Every message, call and known column shows in the rendered text, and only the assistant's words carry loss, or the
row is refused. The tokens that open and close a turn come from the template alone.

A template drops in silence what it does not know. So a conversation is rendered once more with sentinels around its
segments, which tell whether each shows, and where. turns.py puts the loss on the assistant's, and columns.py looks for
the row's other columns in the messages.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter, apply_template, read_tools, read_variables
from trainers.data.chat.messages import (
    Message,
    Messages,
    carries_loss,
    is_plain,
    split_thinking,
    without_loss,
    without_whitespace,
)
from trainers.data.chat.sentinels import (
    TOKEN_BREAK,
    ExpectedSegment,
    Segment,
    SentinelMessages,
    escape_tokens,
    image_mark,
)
from trainers.data.chat.template import ChatTemplate
from trainers.data.chat.tool_calls import ToolCall, function_of, to_openai_form, with_function
from trainers.data.images.cells import MARKER
from trainers.data.row import Row, parse_if_json

_MAX_PREDICTED_MESSAGES = 64  # Longer conversations rarely have the same roles, so their scaffolds are not reused.


@dataclass(frozen=True)
class RenderedChat:
    """A conversation as text, and where its messages are in it."""

    text: str  # with a TOKEN_BREAK in each of the template's tokens that the row spells
    messages: Messages  # as the template got them
    segments: list[Segment]  # in the order of the text
    template: ChatTemplate


def render_dialogue(chat: ChatFormatter, messages: Messages, row: Row) -> RenderedChat:
    """Render a whole conversation to train on."""
    return _render(chat, messages, row, options={})


def render_prompt(chat: ChatFormatter, messages: Messages, row: Row) -> str:
    """Return the text for the model to go on from: a new turn, or the last one if that is the assistant's."""
    *history, last = messages
    history = [without_loss(message) for message in history]
    option = "continue_final_message" if last["role"] == "assistant" else "add_generation_prompt"
    return _render(chat, [*history, last], row, options={option: True}).text


def verbatim_prompt(chat: ChatFormatter, prompt: str, row: Row) -> str | None:
    """Return the text of a prompt that needs no template, because there is none or it has been through it.

    Return None for any other prompt.
    """
    system = chat.system_prompt_for(row)
    tools = read_tools(row)
    if chat.template is None:
        if tools:
            raise _not_shown_error(row, "the row's `tools`", "Remove them")
        chat.check_variables(read_variables(row), row.origin)
        if not system:
            return prompt
        bos = chat.tokenizer.bos_token
        prefix = bos if bos and prompt.startswith(bos) else ""
        return f"{prefix}{system}\n\n{prompt.removeprefix(prefix)}"

    template = chat.template_for({})
    if not template.is_rendered(prompt):
        return None
    tool_names = [str(function_of(tool).get("name", "")) for tool in tools]
    if not all(text.strip() in prompt for text in [system or "", *tool_names]):
        raise ConfigError(
            f"{row.origin}: the prompt has been through the chat template already, so no system prompt or tool can be "
            "added. Leave out data.system_prompt and the columns `system` and `tools`, or give the prompt as messages."
        )
    return prompt if prompt.startswith(template.bos) else template.bos + prompt


def _render(chat: ChatFormatter, messages: Messages, row: Row, options: dict[str, bool]) -> RenderedChat:
    """Adapt the messages to the template, render them, and check that all of them show.

    `options` go to the template. A prompt has one, and a conversation to train on has none.
    """
    tools = read_tools(row)
    variables = read_variables(row)
    has_calls = any("tool_calls" in message for message in messages)
    chat.check_variables(variables, row.origin)
    template = chat.template_for({}, bool(tools), has_calls)
    try:
        if tools or variables:
            tools, variables = escape_tokens([tools, variables], template.control_tokens)
            template = chat.template_for(variables, bool(tools), has_calls)
        messages = chat.with_system_prompt(_with_image_markers(chat, messages, row), row)
        marks = (image_mark(image.size) for image in row.images)
        messages = [_adapt_message(message, template, row, marks) for message in messages]
    except ValueError as error:
        raise ConfigError(f"{row.origin} {error}. Correct the row.") from None
    if tools and not template.shows_tools:
        raise _not_shown_error(row, "the row's `tools`", "Use data.chat_template=chatml_tools, remove such rows")

    try:
        return _render_and_check(template, messages, tools, row, options)
    except ConfigError:
        if not (tools or has_calls):
            raise
    # Many templates read tools and calls only in OpenAI's form.
    messages = [_with_openai_calls(message) for message in messages]
    tools = [to_openai_form(tool) for tool in tools]
    return _render_and_check(template, messages, tools, row, options)


def _with_image_markers(chat: ChatFormatter, messages: Messages, row: Row) -> Messages:
    """Return the messages with a marker for each of the row's images. By default those begin the user's first turn."""
    if not row.images:
        # Within a sentence the marker may be text, as in a question about SVG.
        texts = [message["content"].strip() for message in messages if _may_have_images(message)]
        if chat.image_tokens and any(text.startswith(MARKER) or text.endswith(MARKER) for text in texts):
            raise ValueError(f"has a place for an image, {MARKER}, and none in a column `image` or `images`")
        return messages
    count = sum(message["content"].count(MARKER) for message in messages if _may_have_images(message))
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if count == 0 and first is not None:
        marked = messages[first] | {"content": MARKER * len(row.images) + messages[first]["content"]}
        return [*messages[:first], marked, *messages[first + 1 :]]
    if count != len(row.images):
        raise ValueError(f"has {len(row.images)} images, and its messages have a place for {count}")
    return messages


def _may_have_images(message: Message) -> bool:
    return message["role"] not in ("assistant", "system")


def _adapt_message(message: Message, template: ChatTemplate, row: Row, image_marks: Iterator[str]) -> Message:
    """Return the message in the form that the template reads, with the template's tokens escaped."""
    role = template.role_replacements.get(message["role"], message["role"])
    content = message["content"]
    extras = {key: value for key, value in message.items() if key not in ("role", "content")}
    if "tool_calls" in extras:
        extras["tool_calls"] = [_adapt_arguments(call, template, row) for call in extras["tool_calls"]]
    if role == "assistant":
        thinking, answer = split_thinking(content)
        if thinking and not extras.get("reasoning_content") and template.wants_thinking_apart:
            extras["reasoning_content"] = re.sub("</?think>", "", thinking).strip()
            content = answer.lstrip()
    # The assistant may write a call or its thinking with the template's tokens.
    tokens = template.turn_tokens if role == "assistant" else template.control_tokens
    first, *rest = escape_tokens(
        content.split(MARKER) if row.images and _may_have_images(message) else [content], tokens
    )
    content = first + "".join(next(image_marks) + text for text in rest)
    return {"role": role, "content": content, **escape_tokens(extras, template.control_tokens)}


def _adapt_arguments(call: ToolCall, template: ChatTemplate, row: Row) -> ToolCall:
    function = function_of(call)
    arguments = function.get("arguments", function.get("parameters")) or {}
    if not template.wants_arguments_as_text:
        arguments = parse_if_json(arguments, row.origin)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return with_function(call, arguments=arguments)


def _with_openai_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [to_openai_form(call) for call in message["tool_calls"]]}


def _render_and_check(
    template: ChatTemplate, messages: Messages, tools: list[Any], row: Row, options: dict[str, bool]
) -> RenderedChat:
    """Render the messages and find their segments: by a prediction where that holds, since sentinels take longer."""
    predicted = None if tools or row.images else _predict(template, messages, options)
    if predicted and template.renders_as(predicted.text, messages, is_prompt=bool(options)):
        return predicted
    text = apply_template(template, messages, tools, row.origin, **options)
    if predicted and predicted.text == text:
        return predicted

    tool_names = [function_of(tool).get("name", "") for tool in tools]
    if not all(name in text for name in tool_names if _is_identifier(name)):
        raise _not_shown_error(row, "all of the row's `tools`", "Correct them")
    segments = _find_segments(template, messages, tools, row, options, text)
    return RenderedChat(text, messages, segments, template)


def _predict(template: ChatTemplate, messages: Messages, options: dict[str, bool]) -> RenderedChat | None:
    """Return what plain messages become if they stand where others of their roles do, or None for other messages."""
    if "continue_final_message" in options or len(messages) > _MAX_PREDICTED_MESSAGES:
        return None
    if not all(map(is_plain, messages)):
        return None
    roles = tuple(message["role"] for message in messages)
    scaffold = template.scaffold(roles, bool(options))
    if scaffold is None:
        return None

    text = scaffold[0]
    segments = []
    for index, message in enumerate(messages):
        content = message["content"]
        segments.append(Segment(len(text), len(text) + len(content), index, "text"))
        text += content + scaffold[index + 1]
    return RenderedChat(text, messages, segments, template)


def _find_segments(
    template: ChatTemplate, messages: Messages, tools: list[Any], row: Row, options: dict[str, bool], text: str
) -> list[Segment]:
    """Return where the segments are in `text`, by rendering with sentinels. Refuse the row if one is lost."""
    for is_tight in (False, True):  # Tight sentinels are for templates that the others disturb.
        wrapped = SentinelMessages(messages, is_tight)
        stripped_text, found = wrapped.locate(apply_template(template, wrapped.messages, tools, row.origin, **options))
        if stripped_text == text:
            break

    # Turns with loss are checked first, since a lost call explains its lost result.
    pairs = zip(wrapped.expected, found, strict=True)
    for expected, segment in sorted(pairs, key=lambda pair: not carries_loss(messages[pair[0].message])):
        shown = stripped_text[segment.start : segment.end] if segment else None
        _check_segment(expected, shown, messages[expected.message], row)

    if stripped_text != text and not options:  # A prompt has no loss to place.
        raise ConfigError(
            f"{row.origin}: the chat template rewrites the row's text, so the assistant's turns cannot be found in it. "
            "Check data.chat_template."
        )
    segments = sorted(segment for segment in found if segment)
    _check_arguments(messages, segments, stripped_text, row)
    return segments


def _check_segment(expected: ExpectedSegment, shown: str | None, message: Message, row: Row) -> None:
    """Refuse a row if the template leaves a segment out, or shortens one that carries loss."""
    if shown == expected.text:
        return
    if shown is not None:
        is_shortened = len(without_whitespace(shown)) < len(without_whitespace(expected.text))
        if not (is_shortened and carries_loss(message)):
            return

    which = f"message {expected.message + 1}"
    quote = repr(expected.text.strip().replace(TOKEN_BREAK, "")[:40])
    if expected.kind == "call":
        raise _not_shown_error(row, f"the call of {quote} in {which}", "Remove such rows")
    if expected.kind == "text" and "tool_calls" in message:
        raise _not_shown_error(row, f"the text beside the calls of {which} ({quote})", "Remove that text")
    if expected.kind == "text":
        raise _not_shown_error(row, f"{which} ({quote}, from `{message['role']:.40}`)", "Correct its role")
    if carries_loss(message):  # Earlier thinking is left out of a prompt at inference too.
        raise ConfigError(
            f"{row.origin}: the chat template does not show the thinking of {which} ({quote}). Set "
            "data.drop_thinking=true to train without it, or data.chat_template to one that shows it. If it shows only "
            'the last turn\'s, make a row for each turn, with "weight": 0 on the turns before.'
        )


def _check_arguments(messages: Messages, segments: list[Segment], text: str, row: Row) -> None:
    """Look for each call's arguments between the segments before and after its name."""
    calls = {index: iter(message["tool_calls"]) for index, message in enumerate(messages) if "tool_calls" in message}
    for index, segment in enumerate(segments):
        if segment.kind != "call":
            continue
        function = function_of(next(calls[segment.message]))
        start = segments[index - 1].end if index > 0 else 0
        end = segments[index + 1].start if index + 1 < len(segments) else len(text)
        if not all(word in text[start:end] for word in _words_to_show(function["arguments"])):
            what = f"the arguments of `{function['name']:.60}` in message {segment.message + 1}"
            raise _not_shown_error(row, what, "Write them as a JSON object")


def _words_to_show(arguments: Any) -> list[str]:
    """Return what a template must write of a call's arguments, in whatever syntax it writes them."""
    if isinstance(arguments, dict):
        return [name for name, value in arguments.items() if _is_identifier(name) and value is not None]
    if isinstance(arguments, str):
        return [arguments.strip()]
    return []


def _is_identifier(name: Any) -> bool:
    """Return whether a name is written the same however a template quotes it."""
    return isinstance(name, str) and name.isascii() and name.isidentifier()


def _not_shown_error(row: Row, what: str, fix: str) -> ConfigError:
    return ConfigError(
        f"{row.origin}: the chat template does not show {what}. {fix}, or set data.chat_template to one that does."
    )
