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
from trainers.data.chat.messages import Messages, from_json, is_gap
from trainers.data.chat.span_tokenizer import SpanTokenizer
from trainers.data.chat.template import PROBE_TOOLS, ChatTemplate, variables_of
from trainers.data.row import Row

log = logging.getLogger(__name__)

# For messages to a base model, which has no template of its own.
PLAIN = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_BOM = "\ufeff"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


class ChatFormatter:
    def __init__(self, data: DataConfig, tokenizer: Any, day: date | None = None) -> None:
        """A template that writes today's date writes `day`, so that tokens do not depend on when they are made."""
        self.data, self.tokenizer, self.tokens = data, tokenizer, SpanTokenizer(tokenizer)
        self.template = _template(data, tokenizer)  # with none, text is sent as it is
        source = tool_source = self.template or PLAIN
        if data.chat_template is None and isinstance(tokenizer.chat_template, dict):
            tool_source = tokenizer.chat_template.get("tool_use", source).removeprefix(_BOM)
        day = day or date.today()
        self._source, self._tool_source = _dated(source, day), _dated(tool_source, day)
        self._templates = functools.lru_cache(maxsize=64)(self._make_template)
        for name in data.chat_template_kwargs:
            if name not in self._known_variables:
                raise self._unread(name, "data.chat_template_kwargs")

    def key(self) -> Any:
        """All that decides the tokens of a conversation."""
        templates = [self.template is None, self._source, self._tool_source, self.data.chat_template_kwargs]
        return [tokenizer_key(self.tokenizer), templates, self.data.system_prompt]

    def set_tokenizer_template(self, has_messages: bool) -> None:
        """Leave the template in use on the tokenizer, which is exported with the model."""
        if self.template is None and has_messages:
            log.warning(
                "There is no chat template, so turns are written `User: ...`. Set data.chat_template for another form."
            )
            self.tokenizer.chat_template = PLAIN
        elif self.template is None:
            self.tokenizer.chat_template = None  # The model's own was not trained with.
        elif not (self.tokenizer.chat_template and self.template == self.tokenizer.get_chat_template()):
            self.tokenizer.chat_template = self.template

    def render(self, messages: Messages, row: Row, **options: bool) -> str:
        """Return what the template makes of messages, unchecked. Rows to train on go through rendering.py."""
        tools = tools_of(row)
        template = self.template_for(variables_in(row), bool(tools))
        return apply(template, self.with_system(messages, row), tools, row.origin, **options)

    def system_for(self, row: Row) -> str | None:
        own = row.columns.get("system")
        return own if isinstance(own, str) and own else self.data.system_prompt

    def with_system(self, messages: Messages, row: Row) -> Messages:
        system = self.system_for(row)
        if system and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def template_for(self, variables: dict[str, Any], has_tools: bool = False, has_calls: bool = False) -> ChatTemplate:
        """Return the template with a row's own variables, which go before those of the config."""
        has_tools = has_tools or bool(self.data.chat_template_kwargs.get("tools"))
        source = self._tool_source if has_tools or has_calls else self._source
        return self._templates(source, json.dumps(variables, default=str) if variables else "{}", has_tools)

    def _make_template(self, source: str, variables: str, has_tools: bool) -> ChatTemplate:
        tools = {"tools": PROBE_TOOLS} if has_tools else {}  # A row's own take their place.
        return ChatTemplate(self.tokenizer, source, tools | self.data.chat_template_kwargs | json.loads(variables))

    def check_variables(self, variables: dict[str, Any], origin: str) -> None:
        """Refuse a row's variable that would have no effect, unless it switches a feature that the template lacks."""
        for name, value in variables.items():
            if name in self._known_variables or value in ("", [], {}):
                continue
            if not isinstance(value, bool) or self._nearest(name):
                raise self._unread(name, f"{origin}: chat_template_kwargs")

    @functools.cached_property
    def _known_variables(self) -> frozenset[str]:
        try:
            return variables_of(self._source) | variables_of(self._tool_source)
        except jinja2.TemplateError as error:
            raise ConfigError(f"The chat template is not valid ({brief(error)}). Check data.chat_template.") from None

    def _nearest(self, name: str) -> list[str]:
        return difflib.get_close_matches(name, self._known_variables, n=1, cutoff=0.65)

    def _unread(self, name: str, where: str) -> ConfigError:
        known = ", ".join(self._nearest(name) or sorted(self._known_variables))
        fix = f"It reads {known}. Correct the name, or leave it out." if known else "Leave it out."
        return ConfigError(f"{where}.{name} would have no effect, since the chat template has no such variable. {fix}")


def apply(template: ChatTemplate, messages: Messages, tools: list[Any], origin: str, **options: bool) -> str:
    try:
        return template.render(messages, **options, **({"tools": tools} if tools else {}))
    except Exception as error:  # A template is a program, and can raise anything.
        raise ConfigError(
            f"The chat template fails on {origin} ({brief(error)}). Correct the row or data.chat_template."
        ) from None


def tools_of(row: Row) -> list[dict[str, Any]]:
    written = row.columns.get("tools")
    if is_gap(written) or not written:
        return []
    tools = from_json(written, row.origin) or []
    tools = [from_json(tool, row.origin) for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ConfigError(f"{row.origin}: `tools` must be a list of JSON schemas. Correct it, or rename the column.")
    return tools


def variables_in(row: Row) -> dict[str, Any]:
    written = row.columns.get("chat_template_kwargs")
    if is_gap(written) or not written:
        return {}
    variables = from_json(written, row.origin)
    if not isinstance(variables, dict):
        raise ConfigError(f"{row.origin}: `chat_template_kwargs` must be a JSON object. Correct the row.")
    return {name: value for name, value in variables.items() if not is_gap(value)}


def tokenizer_key(tokenizer: Any) -> Any:
    """All that decides the tokens of a text."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = [tokenizer.get_vocab(), repr(tokenizer.init_kwargs)]
    options = [type(tokenizer).__name__, getattr(tokenizer, "split_special_tokens", None)]
    return [rules, options, repr(tokenizer.special_tokens_map)]


def _dated(source: str, day: date) -> str:
    return _TODAY.sub(lambda call: f"{call[1]}{day.strftime(call[2])}{call[1]}", source)


def _template(data: DataConfig, tokenizer: Any) -> str | None:
    chosen = data.chat_template
    if chosen is None:
        return tokenizer.get_chat_template().removeprefix(_BOM) if tokenizer.chat_template else None
    if chosen.lower() in ("none", "false"):
        return None
    if "{{" in chosen or "{%" in chosen:
        return chosen.removeprefix(_BOM)
    try:
        return Path(chosen).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(
            f"Cannot read data.chat_template={chosen}: {cause}. Give a Jinja file, Jinja text or `none`."
        ) from None
