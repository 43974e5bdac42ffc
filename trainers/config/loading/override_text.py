"""Overrides as they are shown and stored: fit to be typed again, and without secrets."""

import json
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, Transformer

from trainers.config.loading.grammar import key_of
from trainers.config.secrets.detection import HIDDEN, Secrets
from trainers.config.secrets.redaction import hide_at

_REFERENCE = re.compile(r"'?\$\{(oc\.env:)?[\w.]+\}'?")


def plain(override: str) -> str:
    """Return the override as a user would type it, without the quotes that `arguments.parse` has added in vain."""
    return re.sub(r"^([^=]*=)'([\w./:+-]+)'$", r"\1\2", override)


def storable(override: str, others: Secrets | None = None) -> str:
    """Return the override without its secrets, or any copy of the `others` of its command."""
    override = _requoted(override)
    redacted, found = _hide(override, others)
    if not found:
        return override
    key = override.partition("=")[0]
    is_partly_hidden = isinstance(redacted, str) and redacted != HIDDEN
    return f"{key}={quoted(redacted) if is_partly_hidden else HIDDEN}"


def secrets_in(overrides: Iterable[str], others: Secrets | None = None) -> Secrets:
    """Return the secrets among the overrides' values, swept ones too."""
    secrets: Secrets = []
    for override in overrides:
        for choice in each_choice(override):
            _, found = _hide(choice, others)
            secrets += found
    return secrets


def each_choice(override: str) -> list[str]:
    """Return an override for each value that this one spells out. A range or a glob spells out none."""
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_sweep_override():
        return [override]
    sweep = parsed.value()
    if not isinstance(sweep, ChoiceSweep):
        return []
    # `choice()` takes the quotes off its texts, and Hydra does not put them back.
    values = [quoted(value) if isinstance(value, str) else Transformer.str(value) for value in sweep.list]
    return [f"{parsed.get_key_element()}={value}" for value in values]


def quoted(text: str) -> str:
    """Return the text in Hydra's quotes. Unlike in `grammar.quoted`, a reference within it stays a reference."""
    return QuotedString(text, Quote.single).with_quotes()


def _requoted(override: str) -> str:
    """Return the override with quotes in place of a sweeper's backslashes, which would be taken for text."""
    key, _, value = override.partition("=")
    if "\\" not in value or value.startswith(("'", '"')):
        return override
    parsed = _parse_value(value)
    return f"{key}={quoted(parsed)}" if isinstance(parsed, str) else override


def _hide(override: str, others: Secrets | None) -> tuple[Any, Secrets]:
    """Return the override's value as it may be stored, and its secrets. A reference to one is none."""
    key, _, value = override.partition("=")
    if not value or _REFERENCE.fullmatch(value):
        return value, []
    path = key_of(key).split(".")
    parsed = _parse_value(value)
    if path[0] == "hw":
        parsed = json.loads(json.dumps(parsed), parse_int=str, parse_float=str)  # A variable's number is text.
    return hide_at(path, parsed, others)


def _parse_value(value: str) -> Any:
    return OverridesParser.create().parse_override(f"key={value}").value()
