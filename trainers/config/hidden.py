"""What we write carries no secret, and is no more readable than its source.

A config passes through `hide` before it is stored, and through `shareable` before it goes into a report or to W&B.
Messages pass through `scrub`, and files that quote rows through `restrict`. The true values travel to the workers
in one environment variable, from which `reveal` puts them back.
"""

import contextlib
import functools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

import yaml

from trainers.config import secret_forms as forms
from trainers.config.errors import ConfigError
from trainers.config.loading.usage import CONF_DIR

HIDDEN = "<hidden>"
VARIABLE = "TRAINERS_SECRETS"
ENVIRONMENTS = ("env", "network_env")  # the maps of variables in `hw`

# Text for the model. It may speak of passwords and URLs, and a resume and `evaluate` need it as it is.
_PROSE = ("system_prompt", "chat_template", "chat_template_kwargs")

Secrets = list[tuple[list[Any], Any]]  # each value with the path to it


def hide(values: dict[str, Any], others: Secrets | None = None) -> tuple[dict[str, Any], Secrets]:
    """Return the values without their secrets, and those. A copy of a secret, or of one of `others`, is hidden too."""
    known = _secrets_of([*_leaves(values, []), *(others or []), *_carried()]) | _secrets_of_environment()
    found: Secrets = []

    def walk(node: Any, path: list[Any], previous: Any = None) -> Any:
        if isinstance(node, dict):
            return {key: walk(value, [*path, key]) for key, value in node.items()}
        if isinstance(node, list):
            return [walk(item, [*path, index], node[index - 1] if index else None) for index, item in enumerate(node)]
        shown = _shown([*path, previous] if forms.is_flag(previous) else path, node, known)
        if shown is not node:
            found.append((path, node))
        return shown

    return walk(values, []), found


def reveal(values: dict[str, Any]) -> dict[str, Any]:
    """Put back, in place, the secrets that the environment carries."""
    for path, secret in _carried():
        with contextlib.suppress(LookupError, TypeError):
            node: Any = values
            for key in path[:-1]:
                node = node[_stored_key(node, key)]
            last = _stored_key(node, path[-1])
            if is_marked(node[last]):
                node[last] = secret
    return values


def shareable(values: dict[str, Any]) -> dict[str, Any]:
    """Return a config for other people. Any variable may hold a secret, so only a built-in profile's keep a value."""
    shown = hide(values)[0]
    profiles = [yaml.safe_load(path.read_text()) for path in (CONF_DIR / "hw").glob("*.yaml")]
    for block in ENVIRONMENTS:
        variables = shown.get("hw", {}).get(block, {})
        for name, value in variables.items():
            if not any(profile.get(block, {}).get(name) == value for profile in profiles):
                variables[name] = HIDDEN
    return shown


def is_secret(path: list[Any], value: str) -> bool:
    """Return whether `hide` would change this value of the key at `path`."""
    return _shown(path, value, _secrets_of_environment()) is not value


def is_marked(value: Any) -> bool:
    """Return whether `hide` has taken all or a part of this value out. Other text may well contain the mark."""
    if isinstance(value, list):
        return any(map(is_marked, value))
    if isinstance(value, dict):
        return any(map(is_marked, value.values()))
    return isinstance(value, str) and bool(re.search(rf"^{HIDDEN}$|://{HIDDEN}@|[?&=]{HIDDEN}", value))


def agree(one: Any, other: Any) -> bool:
    """Return whether two stored values can be the same. Another release may have hidden more of one, or less."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(agree, one, other))
    for marked, plain in ((one, other), (other, one)):
        if isinstance(marked, str) and HIDDEN in marked:
            pattern = ".*".join(map(re.escape, marked.split(HIDDEN)))
            if re.fullmatch(pattern, str(plain), re.DOTALL):
                return True
    return bool(one == other)


def unknown_secret(key: str) -> ConfigError:
    return ConfigError(f"{key} is {HIDDEN}, since no file keeps a secret. Run the command with its value.")


def scrub(text: str, others: Secrets | None = None) -> str:
    """Return a message without what looks like a secret, or is one of the environment's or of `others`."""
    own = [*(others or []), *_carried()]
    known = _secrets_of(own)
    for _, value in own:
        known.update(forms.opaque_parts(str(value)))  # A server may quote a header or a parameter, of any name.
    # Shells hold placeholders such as `test` and `EMPTY`, which messages use as ordinary words.
    known.update(secret for secret in _secrets_of_environment() if not forms.is_word(secret))
    text = _without(known, text)
    text = forms.mask_urls(text, HIDDEN)
    return _without(set(forms.found_in(text)), text)


class Scrubbed:
    """A text stream, such as a worker's stderr, whose every write is scrubbed. Tracebacks quote URLs and headers."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrub(text) if text.strip() else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def restrict(copy: Path, sources: Iterable[Path]) -> None:
    """Take from a file or folder the rights of its group and of others, unless they can read all of `sources`.

    It never adds a right, and leaves another user's file alone.
    """
    status = copy.stat()
    if status.st_uid != os.geteuid():
        return
    denied = _denied(copy, sources)
    if not status.st_mode & denied:
        return
    with contextlib.suppress(OSError):  # Some file systems are read-only, or have no modes.
        for path in [copy, *(inner for inner in copy.rglob("*") if not inner.is_symlink())]:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~denied)


def _without(secrets: set[str], text: str) -> str:
    """Return the text with the mark in place of each secret. One that could be part of a word must stand alone."""
    for secret in sorted(secrets, key=len, reverse=True):
        if forms.is_distinctive(secret):
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
    return text


def _shown(path: Sequence[Any], value: Any, known: Set[str]) -> Any:
    """Return the value as it may be stored, which is the same object if it has no secret."""
    is_long_number = isinstance(value, int) and value >= 1000  # A password can be all digits.
    if not (isinstance(value, str) or is_long_number) or forms.is_placeholder(str(value)):
        return value
    if _is_named_as_secret(path, str(value)):
        return HIDDEN
    if is_long_number:
        return value
    is_in_open_map = len(path) > 2  # Elsewhere a short secret, such as `test`, may be a choice of ours by chance.
    if is_in_open_map and value in known:
        return HIDDEN
    masked = value if _is_prose(path) else forms.mask_urls(value, HIDDEN, is_value=True)
    has_copy = any(secret in masked and forms.is_distinctive(secret) for secret in known)
    if has_copy or _found_in(path, masked):
        return HIDDEN
    return value if masked == value else masked


def _is_prose(path: Sequence[Any]) -> bool:
    return len(path) > 1 and path[0] == "data" and path[1] in _PROSE


def _found_in(path: Sequence[Any], text: str) -> list[str]:
    """Return the parts of a key's value that have a secret's form. In prose, only what looks like a key counts."""
    return [part for part in forms.found_in(text) if not _is_prose(path) or forms.is_key(part)]


def _is_named_as_secret(path: Sequence[Any], value: str) -> bool:
    """All that is inside a map or list with such a name, as `credentials` or `headers`, is secret."""
    names = _names(path, value)
    if len(names) > 2 and names[0] == "hw" and names[1] in ENVIRONMENTS and forms.is_secret_variable(names[2]):
        return True
    if any(map(forms.is_headers, names)) and not forms.is_plain_header(names[-1]):
        return True
    return any(map(forms.is_secret_name, names))


def _names(path: Sequence[Any], value: str) -> list[str]:
    """Return those names on the path to a value that can mark it as a secret."""
    names = [name for name in path if isinstance(name, str)]
    if names[:2] == ["reward", "parts"]:
        del names[2:3]  # A part's name says what it rewards.
    if names[:1] in (["data"], ["model"]) and forms.is_column(names[-1], value):
        del names[-1]
    return names


def _secrets_of(values: Secrets) -> set[str]:
    """Return the secrets among and within these values, so that their copies can be found."""
    known: set[str] = set()
    for path, value in values:
        if not isinstance(value, str):
            continue
        names = _names(path, value)
        if names and forms.is_secret_name(names[-1]) and not _is_file(value):
            known.add(value)
        known.update(_found_in(path, value))
    known |= {unquote(secret) for secret in known}
    for name in ("USER", "HOME", "PWD"):  # A password that is also the user's name, or a folder's, is in every path.
        public = os.environ.get(name, "")
        known -= {public, *public.split("/")}
    return {secret for secret in known if forms.may_be_secret(secret) and secret not in HIDDEN}


def _secrets_of_environment() -> frozenset[str]:
    return _secrets_of_variables(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)  # Each line of a log asks, and the environment seldom changes.
def _secrets_of_variables(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(_secrets_of([([name], value) for name, value in variables if name != VARIABLE]))


def _is_file(value: str) -> bool:
    """Unlike Path's, these functions raise nothing for a long or strange name."""
    return value.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _leaves(node: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(value, [*path, key])
    else:
        yield path, node


def _carried() -> Secrets:
    return json.loads(os.environ.get(VARIABLE, "[]"))


def _stored_key(node: Any, key: Any) -> Any:
    """JSON has made text of a map's numeric keys."""
    return str(key) if isinstance(node, dict) and key not in node else key


def _denied(copy: Path, sources: Iterable[Path]) -> int:
    """Return the bits of mode that the copy must not have."""
    group = None if _has_acl(copy) else copy.stat().st_gid
    files = {source.resolve() for source in sources}
    folders = {folder for file in files for folder in file.parents}
    folders -= set(copy.resolve().parents)  # These guard the copy as well.
    denied = 0
    for paths, for_group, for_others in ((files, stat.S_IRGRP, stat.S_IROTH), (folders, stat.S_IXGRP, stat.S_IXOTH)):
        for path in paths:
            status = path.stat()
            if _has_acl(path) or not status.st_mode & for_group:  # Under an ACL the mode does not say who may read.
                return stat.S_IRWXG | stat.S_IRWXO
            if not status.st_mode & for_others:
                denied |= stat.S_IRWXO if status.st_gid == group else stat.S_IRWXG | stat.S_IRWXO
    return denied


def _has_acl(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # The file system, or the system, has no such attributes.
        return False
