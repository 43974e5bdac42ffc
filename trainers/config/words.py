"""Overrides as they are shown and stored: fit to be typed again, and without secrets."""

import json
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from trainers.config.arguments import key_of
from trainers.config.hidden import HIDDEN, hide


def plain(override: str) -> str:
    """As a user would type it, without the quotes that `arguments.parse` has added in vain."""
    return re.sub(r"^([^=]*=)'([\w./:+-]+)'$", r"\1\2", override)


def storable(override: str) -> str:
    return _without_secrets(_requoted(override))


def _requoted(override: str) -> str:
    """With quotes in place of the backslashes that a sweeper writes, which would be taken for text."""
    key, _, value = override.partition("=")
    if "\\" in value and value[0] not in "'\"" and isinstance(text := _read(value), str):
        return f"{key}={QuotedString(text, Quote.single).with_quotes()}"
    return override


def _without_secrets(override: str) -> str:
    """With its value hidden, if any part of that looks like a secret. A reference to one stays."""
    key, _, value = override.partition("=")
    if not value or re.fullmatch(r"'?\$\{(oc\.env:)?[\w.]+\}'?", value):
        return override
    tree: Any = json.loads(json.dumps(_read(value)), parse_int=str, parse_float=str)  # a variable's number is text
    for name in reversed(key_of(key).split(".")):
        tree = {name: tree}
    return f"{key}={HIDDEN}" if hide(tree)[1] else override


def _read(value: str) -> Any:
    return OverridesParser.create().parse_override(f"key={value}").value()
