"""What we write carries no secret, and is no more readable than its source.

A config passes through `hide` before it is stored, and through `shareable` before it goes into a report or to W&B.
Messages pass through `scrub`, and files that quote rows through `restrict`. The true values travel to the workers
in one environment variable, from which `reveal` puts them back.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

import yaml

from trainers.config import secret_forms as forms
from trainers.config.errors import ConfigError
from trainers.config.usage import CONF_DIR

HIDDEN = "<hidden>"
VARIABLE = "TRAINERS_SECRETS"
ENVIRONMENTS = ("env", "network_env")  # the maps of variables in `hw`

# A known secret of this length is searched for within any text. A shorter one could be part of an ordinary word.
LONG_SECRET = 8

Secrets = list[tuple[list[Any], Any]]  # each value with the path to it


def hide(values: dict[str, Any], others: Secrets | None = None) -> tuple[dict[str, Any], Secrets]:
    """Return the values without their secrets, and those. A copy of a secret, or of one of `others`, is hidden too."""
    known = _known([*_leaves(values, []), *(others or [])])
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
    return _shown(path, value, _known([])) is not value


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
    known = _known(others or [])
    for _, value in (*(others or []), *_carried()):
        known.update(forms.opaque_parts(str(value)))  # A server may quote a header or a parameter, of any name.
    for secret in sorted(known, key=len, reverse=True):
        pattern = re.escape(secret) if len(secret) >= LONG_SECRET else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
        text = re.sub(pattern, HIDDEN, text)
    text = forms.mask_urls(text, HIDDEN)
    for secret in set(forms.found_in(text)):
        text = text.replace(secret, HIDDEN)
    return text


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


def _shown(path: Sequence[Any], value: Any, known: set[str]) -> Any:
    """Return the value as it may be stored, which is the same object if it has no secret."""
    is_long_number = isinstance(value, int) and value >= 1000  # A password can be all digits.
    if not (isinstance(value, str) or is_long_number) or value in ("", HIDDEN) or forms.is_reference(str(value)):
        return value
    is_variable = len(path) > 2 and path[0] == "hw" and path[1] in ENVIRONMENTS
    if _has_secret_name(path) or (is_variable and forms.is_secret_variable(path[2])):
        return HIDDEN
    is_in_open_map = len(path) > 2  # Elsewhere a short secret, such as `test`, may be a choice of ours by chance.
    if is_in_open_map and value in known:
        return HIDDEN
    if is_long_number:
        return value
    masked = forms.mask_urls(value, HIDDEN, is_value=True)
    if any(forms.found_in(masked)) or any(secret in masked for secret in known if len(secret) >= LONG_SECRET):
        return HIDDEN
    return value if masked == value else masked


def _has_secret_name(path: Sequence[Any]) -> bool:
    """All that is inside a map or list with such a name, as `credentials` or `headers`, is secret."""
    names = [name for name in path if isinstance(name, str)]
    if names[:2] == ["reward", "parts"]:
        del names[2:3]  # A part's name says what it rewards.
    if any(map(forms.is_headers, names)) and not forms.is_plain_header(names[-1]):
        return True
    return any(map(forms.is_secret_name, names))


def _known(candidates: Secrets) -> set[str]:
    """Return the secrets within these values, within those that the launcher sent, and within the environment."""
    variables: Secrets = [([name], value) for name, value in os.environ.items() if name != VARIABLE]
    known: set[str] = set()
    for path, value in (*candidates, *_carried(), *variables):
        if not isinstance(value, str) or not path:
            continue
        names = [name for name in path if isinstance(name, str)]
        is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (as PWD; Path raises on long names)
        if names and forms.is_secret_name(names[-1]) and not is_file:
            known.add(value)
        known.update(forms.found_in(value))
    known |= {unquote(secret) for secret in known}
    return {secret for secret in known if forms.may_be_secret(secret) and secret not in HIDDEN}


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
