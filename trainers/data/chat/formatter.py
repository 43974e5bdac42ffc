"""The chat template that a run uses, with the system prompt, tools and variables that each row adds to it."""

import difflib
import functools
import json
import logging
import re
from datetime import date
from pathlib import Path
from typing import Any

import jinja2

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import DataConfig
from trainers.data.chat.messages import Messages
from trainers.data.chat.span_tokenizer import SpanTokenizer, tokenizer_key
from trainers.data.chat.template import PROBE_TOOLS, ChatTemplate, variables_of
from trainers.data.images.image import ImageTokens
from trainers.data.readers.text import BYTE_ORDER_MARK, decode
from trainers.data.row import Row, is_missing, parse_if_json
from trainers.run.paths import is_template_file, unreadable_template

log = logging.getLogger(__name__)

# This is for messages to a base model, which has no template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(?P<quote>["'])(?P<format>[^"']*)(?P=quote)\s*\)""")


class ChatFormatter:
    """A run's tokenizer and chat template, as the `data` config sets them up."""

    def __init__(
        self, data: DataConfig, tokenizer: Any, day: date | None = None, image_tokens: ImageTokens | None = None
    ) -> None:
        """A template that writes today's date writes `day`, so that tokens do not depend on when they are made."""
        self.data = data
        self.tokenizer = tokenizer
        self.image_tokens = image_tokens
        self.tokens = SpanTokenizer(tokenizer)
        self.template = _choose_template(data.chat_template, tokenizer)  # With none, text is sent as it is.

        source = self.template or PLAIN_TEMPLATE
        tool_source = source
        if data.chat_template is None and isinstance(tokenizer.chat_template, dict):
            tool_source = tokenizer.chat_template.get("tool_use", source).removeprefix(BYTE_ORDER_MARK)
        day = day or date.today()
        self._source = _with_fixed_date(source, day)
        self._tool_source = _with_fixed_date(tool_source, day)
        self._cached_template = functools.lru_cache(maxsize=64)(self._make_template)

        for name in data.chat_template_kwargs:
            if name not in self._known_variables:
                raise self._unknown_variable_error(name, "data.chat_template_kwargs")

    def key(self) -> Any:
        """Return, as JSON, all that decides the tokens of a conversation."""
        templates = [self.template is None, self._source, self._tool_source, self.data.chat_template_kwargs]
        return [tokenizer_key(self.tokenizer), templates, self.data.system_prompt]

    def set_tokenizer_template(self, has_messages: bool) -> None:
        """Leave the template in use on the tokenizer, which is exported with the model."""
        tokenizer = self.tokenizer
        if self.template is None and has_messages:
            log.warning(
                "There is no chat template, so turns are written `User: ...`. Set data.chat_template for another form."
            )
            tokenizer.chat_template = PLAIN_TEMPLATE
        elif self.template is None:
            tokenizer.chat_template = None  # The model's own was not trained with.
        elif not tokenizer.chat_template or self.template != tokenizer.get_chat_template():
            tokenizer.chat_template = self.template

    def concatenating_template(self) -> str:
        """Return a template that writes messages as plain text is trained: end to end, between the BOS and the EOS."""
        prefix, _ = self.tokens.affixes
        suffix = self.tokens.ending
        opening, ending = (json.dumps(self.tokenizer.decode(ids), ensure_ascii=False) for ids in (prefix, suffix))
        contents = "{% for message in messages %}{{ message.content }}{% endfor %}"
        return f"{{{{ {opening} }}}}{contents}{{{{ {ending} if not add_generation_prompt }}}}"

    def render(self, messages: Messages, row: Row, **options: bool) -> str:
        """Return what the template makes of messages, unchecked. Rows to train on go through rendering.py."""
        tools = read_tools(row)
        template = self.template_for(read_variables(row), has_tools=bool(tools))
        return apply_template(template, self.with_system_prompt(messages, row), tools, row.origin, **options)

    def system_prompt_for(self, row: Row) -> str | None:
        """Return the row's own system prompt, or else that of the config."""
        system = row.columns.get("system")
        return system if isinstance(system, str) and system else self.data.system_prompt

    def with_system_prompt(self, messages: Messages, row: Row) -> Messages:
        """Return the messages after a system turn, unless they begin with one or there is no system prompt."""
        system = self.system_prompt_for(row)
        if system and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def template_for(self, variables: dict[str, Any], has_tools: bool = False, has_calls: bool = False) -> ChatTemplate:
        """Return the template with a row's own variables, which override those of the config."""
        has_tools = has_tools or bool(self.data.chat_template_kwargs.get("tools"))
        source = self._tool_source if has_tools or has_calls else self._source
        variables_json = json.dumps(variables, default=str) if variables else "{}"  # A cache's key must be hashable.
        return self._cached_template(source, variables_json, has_tools)

    def check_images(self, text: str, row: Row) -> None:
        """Refuse a row whose rendered text has other image tokens than its images need."""
        if not self.image_tokens or text.count(self.image_tokens.token) == sum(one.tokens for one in row.images):
            return
        raise ConfigError(
            f"{row.origin} spells {self.image_tokens.token} itself, or has images beside text that does not go through "
            "the chat template. Give the prompt as messages, or as plain text with its images in `images`."
        )

    def check_variables(self, variables: dict[str, Any], origin: str) -> None:
        """Refuse a row's variable that would have no effect, unless it switches a feature that the template lacks."""
        for name, value in variables.items():
            if name in self._known_variables or value in ("", [], {}):
                continue
            if not isinstance(value, bool) or self._similar_variables(name):
                raise self._unknown_variable_error(name, f"{origin}: chat_template_kwargs")

    def _make_template(self, source: str, variables_json: str, has_tools: bool) -> ChatTemplate:
        variables = {"tools": PROBE_TOOLS} if has_tools else {}  # A row's own take their place when it is rendered.
        variables |= self.data.chat_template_kwargs
        variables |= json.loads(variables_json)
        return ChatTemplate(self.tokenizer, source, variables, self.image_tokens)

    @functools.cached_property
    def _known_variables(self) -> frozenset[str]:
        try:
            return variables_of(self._source) | variables_of(self._tool_source)
        except jinja2.TemplateError as error:
            raise ConfigError(f"The chat template is not valid ({brief(error)}). Check data.chat_template.") from None

    def _similar_variables(self, name: str) -> list[str]:
        return difflib.get_close_matches(name, self._known_variables, n=1, cutoff=0.65)

    def _unknown_variable_error(self, name: str, where: str) -> ConfigError:
        known = ", ".join(self._similar_variables(name) or sorted(self._known_variables))
        fix = f"It reads {known}. Correct the name, or leave it out." if known else "Leave it out."
        return ConfigError(f"{where}.{name} would have no effect, since the chat template has no such variable. {fix}")


def apply_template(template: ChatTemplate, messages: Messages, tools: list[Any], origin: str, **options: Any) -> str:
    """Render messages, and name the row if the template fails on them."""
    if tools:
        options["tools"] = tools
    try:
        return template.render(messages, **options)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ConfigError(
            f"The chat template fails on {origin} ({brief(error)}). Correct the row or data.chat_template."
        ) from None


def read_tools(row: Row) -> list[dict[str, Any]]:
    """Return the schemas in the row's `tools`. The list, and each of its items, may be JSON text."""
    cell = row.columns.get("tools")
    if is_missing(cell) or not cell:
        return []
    tools = parse_if_json(cell, row.origin) or []
    if isinstance(tools, list):
        tools = [parse_if_json(tool, row.origin) for tool in tools]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise ConfigError(f"{row.origin}: `tools` must be a list of JSON schemas. Correct it, or rename the column.")


def read_variables(row: Row) -> dict[str, Any]:
    """Return the row's `chat_template_kwargs`, which may be JSON text."""
    cell = row.columns.get("chat_template_kwargs")
    if is_missing(cell) or not cell:
        return {}
    variables = parse_if_json(cell, row.origin)
    if not isinstance(variables, dict):
        raise ConfigError(f"{row.origin}: `chat_template_kwargs` must be a JSON object. Correct the row.")
    return {name: value for name, value in variables.items() if not is_missing(value)}


def _choose_template(setting: str | None, tokenizer: Any) -> str | None:
    """Return the Jinja source that a value of data.chat_template stands for, or None for no template."""
    if setting is None:
        return tokenizer.get_chat_template().removeprefix(BYTE_ORDER_MARK) if tokenizer.chat_template else None
    if is_template_file(setting):
        return _read_template(setting)
    if setting.lower() in ("none", "false"):
        return None
    if setting == "chatml_tools":
        return Path(__file__).with_name("chatml_tools.jinja").read_text()
    return setting.removeprefix(BYTE_ORDER_MARK)


def _read_template(name: str) -> str:
    try:
        content = Path(name).expanduser().read_bytes()
        return "".join(decode([content], errors="strict"))
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise unreadable_template(name, cause) from None


def _with_fixed_date(source: str, day: date) -> str:
    """Replace each call of `strftime_now` with a string literal of that day."""

    def literal(call: re.Match[str]) -> str:
        return call["quote"] + day.strftime(call["format"]) + call["quote"]

    return _STRFTIME_NOW.sub(literal, source)
