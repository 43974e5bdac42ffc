"""Which values of a config and of the environment are secrets, by the keys that they are under and by their form."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from trainers.config.secrets import patterns

HIDDEN = "<hidden>"  # It stands where a secret was.
SECRETS_VARIABLE = "TRAINERS_SECRETS"  # It carries a config's secrets to the workers, as JSON.
VARIABLE_MAPS = ("env", "network_env")  # These keys of `hw` hold environment variables.

# These keys of `data` hold text for the model. It may speak of passwords and URLs, and a resume and `evaluate` need it
# as it is.
_PROSE_KEYS = ("system_prompt", "chat_template", "chat_template_kwargs")

KeyPath = Sequence[Any]  # the keys and indices that lead to a value in nested maps and lists
Secrets = list[tuple[list[Any], Any]]  # each value with the path to it


def carried_secrets() -> Secrets:
    """Return the config's secrets that the launcher has handed to this process."""
    return json.loads(os.environ.get(SECRETS_VARIABLE, "[]"))


def secret_texts(values: Secrets) -> set[str]:
    """Return the secrets among and within these values, so that their copies can be found."""
    texts: set[str] = set()
    for path, value in values:
        if not isinstance(value, str):
            continue
        names = _telling_names(path, value)
        if names and patterns.is_secret_name(names[-1]) and not _is_file(value):
            texts.add(value)
        texts.update(secret_parts(path, value))
    texts |= {unquote(text) for text in texts}
    for name in ("USER", "HOME", "PWD"):  # A password that is also the user's name, or a folder's, is in every path.
        public = os.environ.get(name, "")
        texts -= {public, *public.split("/")}
    return {text for text in texts if patterns.may_be_secret(text) and text not in HIDDEN}


def environment_secrets() -> frozenset[str]:
    """Return the secrets among this process's environment variables."""
    return _secrets_of_variables(tuple(os.environ.items()))


def is_prose(path: KeyPath) -> bool:
    return len(path) > 1 and path[0] == "data" and path[1] in _PROSE_KEYS


def secret_parts(path: KeyPath, text: str) -> list[str]:
    """Return the parts of a key's value that have a secret's form. In prose, only what looks like a key counts."""
    parts = list(patterns.found_in(text))
    if is_prose(path):
        return [part for part in parts if patterns.is_key(part)]
    return parts


def is_named_as_secret(path: KeyPath, value: str) -> bool:
    """Return whether the value has a secret's name, or is inside a map or list that has, such as `credentials`."""
    names = _telling_names(path, value)
    is_variable = len(names) > 2 and names[0] == "hw" and names[1] in VARIABLE_MAPS
    if is_variable and patterns.is_secret_variable(names[2]):
        return True
    if any(map(patterns.is_headers, names)) and not patterns.is_plain_header(names[-1]):
        return True
    return any(map(patterns.is_secret_name, names))


def _telling_names(path: KeyPath, value: str) -> list[str]:
    """Return those names on the path to a value that can mark it as a secret."""
    names = [name for name in path if isinstance(name, str)]
    if names[:2] == ["eval", "reward"]:
        del names[0]
    if names[:2] in (["reward", "parts"], ["eval", "sets"]):
        del names[2:3]  # A part's name says what it rewards, and a set's what it tests.
    if names[:1] in (["data"], ["model"]) and patterns.is_column(names[-1], value):
        del names[-1]
    return names


@functools.lru_cache(maxsize=1)  # Each line of a log asks, and the environment seldom changes.
def _secrets_of_variables(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(secret_texts([([name], value) for name, value in variables if name != SECRETS_VARIABLE]))


def _is_file(value: str) -> bool:
    # Unlike Path's, these functions raise nothing for a long or strange name.
    return value.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
