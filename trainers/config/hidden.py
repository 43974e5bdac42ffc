"""Secrets in a config. They are hidden in all that is written, and travel in one environment variable."""

import contextlib
import json
import os
import re
from typing import Any

from trainers.config.errors import ConfigError

HIDDEN = "<hidden>"
VARIABLE = "TRAINERS_SECRETS"

_VARIABLE_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|(^|_)PAT$", re.IGNORECASE)
_KEY_NAME = re.compile(r"token|(.*_)?(hf|api|access|auth)_?(token|key)|(.*_)?(password|secret)(_key)?", re.IGNORECASE)
_VALUE = re.compile(
    r"^(\w+://)?[^\s/:@]+:[^\s/@]+@|://[^\s/@]+@|[?&]\w*(token|key|secret|password)="
    r"|^bearer |^(hf_|sk-|ghp_)[\w-]{20,}$",
    re.IGNORECASE,
)

Secrets = list[tuple[list[Any], str]]  # each with the way to it


def is_secret(path: list[Any], value: str) -> bool:
    """Whether it looks like one."""
    if path[0] == "launcher":  # user@host is none
        return False
    names = _VARIABLE_NAME.search if path[:2] in (["hw", "env"], ["hw", "network_env"]) else _KEY_NAME.fullmatch
    return bool(names(str(path[-1])) or _VALUE.search(value))


def unknown_secret(key: str) -> ConfigError:
    return ConfigError(f"{key} is {HIDDEN}, since no file keeps a secret. Run the command with its value.")


def hide(values: dict[str, Any]) -> tuple[dict[str, Any], Secrets]:
    found: Secrets = []

    def walk(node: Any, path: list[Any]) -> Any:
        if isinstance(node, dict):
            return {key: walk(value, [*path, key]) for key, value in node.items()}
        if isinstance(node, list):
            return [walk(value, [*path, index]) for index, value in enumerate(node)]
        if isinstance(node, str) and node != HIDDEN and is_secret(path, node):
            found.append((path, node))
            return HIDDEN
        return node

    return walk(values, []), found


def reveal(values: dict[str, Any]) -> dict[str, Any]:
    """Put back, in place, those that the environment has."""
    for (*way, last), secret in json.loads(os.environ.get(VARIABLE, "[]")):
        with contextlib.suppress(LookupError):
            node = values
            for key in way:
                node = node[key]
            if node[last] == HIDDEN:
                node[last] = secret
    return values
