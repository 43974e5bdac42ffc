"""Taking the secrets out of a config's values, and putting them back."""

import contextlib
import re
from collections.abc import Iterator, Set
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.groups import option_values, options_of
from trainers.config.secrets import detection, patterns
from trainers.config.secrets.detection import HIDDEN, KeyPath, Secrets

_MARK = re.compile(rf"^{HIDDEN}$|://{HIDDEN}@|[?&=]{HIDDEN}")  # a whole value, or a URL's user info or parameter


def hide(values: dict[str, Any], others: Secrets | None = None) -> tuple[dict[str, Any], Secrets]:
    """Return the values without their secrets, and those. A copy of a secret, or of one of `others`, is hidden too."""
    candidates = [*_leaves(values, []), *(others or []), *detection.carried_secrets()]
    known = detection.secret_texts(candidates) | detection.environment_secrets()
    found: Secrets = []

    def walk(node: Any, path: list[Any], previous_item: Any = None) -> Any:
        if isinstance(node, dict):
            return {key: walk(value, [*path, key]) for key, value in node.items()}
        if isinstance(node, list):
            previous_items = [None, *node]
            return [walk(item, [*path, index], previous_items[index]) for index, item in enumerate(node)]
        names = [*path, previous_item] if patterns.is_flag(previous_item) else path
        redacted = _redacted(names, node, known)
        if redacted is not node:
            found.append((path, node))
        return redacted

    return walk(values, []), found


def hide_at(path: list[str], node: Any, others: Secrets | None = None) -> tuple[Any, Secrets]:
    """Do as `hide` does, for the one value or map that stands at `path` in a config."""
    for name in reversed(path):
        node = {name: node}
    redacted: Any
    redacted, found = hide(node, others)
    for name in path:
        redacted = redacted[name]
    return redacted, found


def reveal(values: dict[str, Any]) -> dict[str, Any]:
    """Put back, in place, the secrets that the environment carries."""
    for path, secret in detection.carried_secrets():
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
    redacted, _ = hide(values)
    profiles = [option_values("hw", option) for option in options_of("hw")]
    for block in detection.VARIABLE_MAPS:
        variables = redacted.get("hw", {}).get(block, {})
        for name, value in variables.items():
            if not any(profile.get(block, {}).get(name) == value for profile in profiles):
                variables[name] = HIDDEN
    return redacted


def is_secret(path: KeyPath, value: str) -> bool:
    """Return whether `hide` would change this value of the key at `path`."""
    return _redacted(path, value, detection.environment_secrets()) is not value


def is_marked(value: Any) -> bool:
    """Return whether `hide` has taken all or a part of this value out. Other text may well contain the mark."""
    if isinstance(value, list):
        return any(map(is_marked, value))
    if isinstance(value, dict):
        return any(map(is_marked, value.values()))
    return isinstance(value, str) and bool(_MARK.search(value))


def agree(one: Any, other: Any) -> bool:
    """Return whether two stored values can be the same. Another release may have hidden more of one, or less."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(agree, one, other))
    return _may_stand_for(one, other) or _may_stand_for(other, one) or bool(one == other)


def unknown_secret(key: str) -> ConfigError:
    """Return the error for a key that has only the placeholder of its secret."""
    return ConfigError(f"{key} is {HIDDEN}, since no file keeps a secret. Run the command with its value.")


def _may_stand_for(marked: Any, plain: Any) -> bool:
    if not (isinstance(marked, str) and HIDDEN in marked):
        return False
    pattern = ".*".join(map(re.escape, marked.split(HIDDEN)))
    return bool(re.fullmatch(pattern, str(plain), re.DOTALL))


def _redacted(path: KeyPath, value: Any, known: Set[str]) -> Any:
    """Return the value as it may be stored, which is the same object if it has no secret."""
    is_long_number = isinstance(value, int) and value >= 1000  # A password can be all digits.
    if not (isinstance(value, str) or is_long_number) or patterns.is_placeholder(str(value)):
        return value
    if detection.is_named_as_secret(path, str(value)):
        return HIDDEN
    if is_long_number:
        return value
    is_in_open_map = len(path) > 2  # Elsewhere a short secret, such as `test`, may be a choice of ours by chance.
    if is_in_open_map and value in known:
        return HIDDEN
    masked = value if detection.is_prose(path) else patterns.mask_urls(value, HIDDEN, is_value=True)
    has_copy = any(secret in masked and patterns.is_distinctive(secret) for secret in known)
    if has_copy or detection.secret_parts(path, masked):
        return HIDDEN
    return value if masked == value else masked


def _leaves(node: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _leaves(value, [*path, key])
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _leaves(item, [*path, index])
    else:
        yield path, node


def _stored_key(node: Any, key: Any) -> Any:
    """Return the key as the node has it. JSON has made text of a map's numeric keys."""
    return str(key) if isinstance(node, dict) and key not in node else key
