"""Overrides as they are shown and stored: fit to be typed again, and without secrets."""

import json
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, Transformer

from trainers.config.loading.arguments import key_of
from trainers.config.secrets.detection import HIDDEN, Secrets
from trainers.config.secrets.redaction import hide


def plain(override: str) -> str:
    """As a user would type it, without the quotes that `arguments.parse` has added in vain."""
    return re.sub(r"^([^=]*=)'([\w./:+-]+)'$", r"\1\2", override)


def storable(override: str, others: Secrets | None = None) -> str:
    """Return the override without its secrets, or any copy of the `others` of its command."""
    override = _requoted(override)
    shown, found = _hide(override, others)
    if not found:
        return override
    is_partly_hidden = isinstance(shown, str) and shown != HIDDEN
    return f"{override.partition('=')[0]}={quoted(shown) if is_partly_hidden else HIDDEN}"


def secrets_in(overrides: Iterable[str], others: Secrets | None = None) -> Secrets:
    """Return the secrets among the overrides' values, swept ones too."""
    singles = (single for override in overrides for single in each_choice(override))
    return [secret for single in singles for secret in _hide(single, others)[1]]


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
    return QuotedString(text, Quote.single).with_quotes()


def _requoted(override: str) -> str:
    """With quotes in place of the backslashes that a sweeper writes, which would be taken for text."""
    key, _, value = override.partition("=")
    if "\\" in value and value[0] not in "'\"" and isinstance(text := _read(value), str):
        return f"{key}={quoted(text)}"
    return override


def _hide(override: str, others: Secrets | None) -> tuple[Any, Secrets]:
    """Return the override's value as it may be stored, and its secrets. A reference to one is none."""
    key, _, value = override.partition("=")
    if not value or re.fullmatch(r"'?\$\{(oc\.env:)?[\w.]+\}'?", value):
        return value, []
    names = key_of(key).split(".")
    tree: Any = _read(value)
    if names[0] == "hw":
        tree = json.loads(json.dumps(tree), parse_int=str, parse_float=str)  # A variable's number is text.
    for name in reversed(names):
        tree = {name: tree}
    shown: Any
    shown, found = hide(tree, others)
    for name in names:
        shown = shown[name]
    return shown, found


def _read(value: str) -> Any:
    return OverridesParser.create().parse_override(f"key={value}").value()
