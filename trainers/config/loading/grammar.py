"""A setting as people type it, rewritten into Hydra's grammar."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.keys import Syntax
from trainers.config.schema import KEYS, find_key
from trainers.config.secrets.detection import HIDDEN
from trainers.config.secrets.redaction import is_marked, is_secret, unknown_secret

_TEXT = (Syntax.TEXT, Syntax.TEXT_WITH_COMMAS, Syntax.VARIABLE, Syntax.TEXT_OR_LIST)
_QUOTED_TEXTS = re.compile(r"""(,?('(\\.|[^'])*'|"(\\.|[^"])*"))+""", re.DOTALL)
_LIST_FOR_HYDRA = re.compile(r"^\[.*['\"\[]|\$\{", re.DOTALL)  # It has quotes, a list or a reference within it.
# A reference to a key or a resolver. ${HOME} or ${price} is a shell's spelling, and stays text.
_REFERENCE = re.compile(r"\$\{([a-z_]+(\.\w+)+[:}]|(seed|output_dir|algo|data|model|hw)\}|(now|hydra):)")
_SWEEP = re.compile(r"(choice|glob|range)\(.*\)")


def key_of(override: str) -> str:
    """Return the key or group that an override sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


def shown(key: str, value: str) -> str:
    """Return the value as a message may quote it."""
    return HIDDEN if is_secret(key_of(key).split("."), value) else value


def to_override(key: str, value: str, sweep: bool) -> str:
    """Return `key=value` as Hydra must be given it."""
    if is_marked(value):
        raise unknown_secret(key_of(key))
    syntax = _syntax_of(key_of(key))
    if syntax is Syntax.TEXT_LIST and not _LIST_FOR_HYDRA.search(value):
        return f"{key}={_text_list(value)}"
    if syntax in _TEXT and not _is_for_hydra(value, syntax) and not (sweep and _SWEEP.fullmatch(value)):
        return f"{_hydra_key(key)}={_text(value, syntax, sweep)}"
    return f"{_hydra_key(key)}={_hydra_value(key, value, syntax, sweep)}"


def _syntax_of(name: str) -> Syntax:
    declared = find_key(name)
    if not declared or (declared.is_map and name == declared.name):  # A map's syntax is that of its entries.
        return Syntax.HYDRA
    return declared.syntax


def _hydra_key(key: str) -> str:
    """Return the key with the plus signs that Hydra wants before it, whichever the user has written."""
    for name, declared in KEYS.items():
        if declared.is_map and f"{key}.".startswith(f"{name}."):
            return f"++{key}"
    if key.lstrip("+") in groups():
        return key.lstrip("+")  # Other Hydra programs want `+experiment=`. Every group here is in the defaults.
    return key


def _text(value: str, syntax: Syntax, sweep: bool) -> str:
    """Return the text in quotes, since Hydra would read `007` as 7 before the schema turned it back into text."""
    keeps_commas = syntax in (Syntax.TEXT_WITH_COMMAS, Syntax.VARIABLE)
    items = value.split(",") if sweep and not keeps_commas else [value]
    return ",".join(item if _is_for_hydra(item, syntax) else quoted(item) for item in items)


def _text_list(value: str) -> str:
    """Return a list of quoted texts, from one that has no quotes and perhaps no brackets."""
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    items = [item.strip() for item in value.split(",")]
    return f"[{','.join(quoted(item) for item in items if item)}]"


def _hydra_value(key: str, value: str, syntax: Syntax, sweep: bool) -> str:
    """Return a value that is meant in Hydra's grammar. One that the grammar cannot read is taken for text."""
    setting = f"{key}={shown(key, value)}"
    if syntax is Syntax.LAYER_NAMES and not value.startswith("[") and not sweep:
        value = "null" if value in ("all-linear", "null") else f"[{value}]"
    elif syntax is Syntax.SHARES and value[:1].isdigit():
        value = f"[{value}]"
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        if value.startswith("[") or (sweep and "," in value):
            raise ConfigError(f"Cannot read {setting}. Put each of its items in quotes: \"'a b'\".") from None
        return quoted(value)
    if parsed.is_sweep_override() and not sweep:
        if syntax not in _TEXT:
            raise ConfigError(f"{setting} has several values. Add -m to run each, or write a list as [a,b].")
        return quoted(value)
    if parsed.is_choice_sweep() and value.startswith("choice("):
        return _with_quotes_kept(value, parsed)
    name = _hydra_key(key)
    takes_one_value = name.isidentifier() and name != "logger" and syntax is not Syntax.TEXT_LIST
    if takes_one_value and isinstance(parsed.value(), list) and not sweep:
        raise ConfigError(f"{name}={value}: a run takes one {name}. To run each, write -m {name}={value[1:-1]}.")
    return value


def _with_quotes_kept(value: str, parsed: Override) -> str:
    """Return a `choice()` as a list with commas if need be, since it drops the quotes that text such as a URL needs."""
    items = list(parsed.sweep_iterator())
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items) or all(re.fullmatch(r"[\w/:+.$%*@?|{} -]*", text, re.ASCII) for text in texts):
        return value
    return ",".join(QuotedString(text, Quote.single).with_quotes() for text in texts)


def _is_for_hydra(value: str, syntax: Syntax) -> bool:
    """Return whether the value of a text key is quoted, null, a list of data, or a reference to a key."""
    if _QUOTED_TEXTS.fullmatch(value) or _REFERENCE.search(value):
        return True
    if value == "null":
        return syntax is not Syntax.VARIABLE
    return syntax is Syntax.TEXT_OR_LIST and value.startswith("[")


def quoted(text: str) -> str:
    """Return the text as a value that Hydra and OmegaConf take literally, whatever `${` it has."""
    return QuotedString(literal(text), Quote.single).with_quotes()


def literal(text: str) -> str:
    """Return the text with each `${` escaped, so that OmegaConf finds no reference in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
