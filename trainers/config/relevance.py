"""A key that would change nothing is a mistake, since its user expects it to."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.config.keys import Condition, Key, has_own_class
from trainers.config.schema import KEYS, Config, find_key

_READ_BY_ALL = ("algo", "model", "data")  # Each of these groups has an option for any algorithm.
_LABELLED = ("algo", "engine", "launcher", "rollout")  # In these blocks `_target_` chooses, and `name` only labels.


def ineffective_keys(config: Config, given: Collection[str]) -> dict[str, str]:
    """Return each key that has no effect, with the message that says why.

    `given` are the keys and groups on the command line.
    """
    messages = _unread_by_algorithm(config, given) | _mere_labels(config, given)
    for name, message in _without_their_conditions(config, given).items():
        messages.setdefault(name, message)
    return messages


def refuse_ineffective(jobs: Sequence[Mapping[str, str]]) -> None:
    """Raise ConfigError for a key that is ineffective in every job. In a sweep, one reader is enough."""
    for name, message in jobs[0].items():
        if all(name in other for other in jobs):
            raise ConfigError(message)


def harmless_keys(config: Config, given: Collection[str]) -> str:
    """Return the plan's line on the keys that were typed in vain, and are allowed."""
    by_reason = defaultdict(list)
    for name in sorted(given):
        declared = find_key(name)
        if declared and declared.notice and declared.notice.applies(config):
            by_reason[declared.notice.text].append(name)
    return "; ".join(f"{', '.join(names)} {reason}" for reason, names in by_reason.items())


def _unread_by_algorithm(config: Config, given: Collection[str]) -> dict[str, str]:
    messages = {}
    for name in sorted(set(given) - set(_READ_BY_ALL)):
        declared = find_key(name.replace("/", "."))
        if not declared or all(map(config.algo.needs.includes, declared.needs or ())):
            continue
        is_group = "." not in name
        if is_group or not _is_default(config, name):
            messages[name] = f"{name} has no effect under algo={config.algo.name}. Leave it out, or change algo."
    return messages


def _mere_labels(config: Config, given: Collection[str]) -> dict[str, str]:
    """Find a `name` that was typed as if it chose an option."""
    messages = {}
    for group in _LABELLED:
        block = getattr(config, group)
        if f"{group}.name" not in given or has_own_class(block):
            continue
        is_option = block.name in groups()[group]
        if group == "algo" and not is_option:
            continue  # A run may be given a name.
        choice = block.name if is_option else "OPTION"
        messages[f"{group}.name"] = f"{group}.name is only a label. Leave it out; to choose, write {group}={choice}."
    return messages


def _without_their_conditions(config: Config, given: Collection[str]) -> dict[str, str]:
    messages = {}
    for name, declared in KEYS.items():
        if declared.is_block or declared.value_in(config) == declared.default:
            continue
        for condition in declared.requires:
            if _is_enforced(condition, declared, given) and not condition.is_met(config):
                messages[name] = f"{name} has no effect without {condition.text}. Add that, or leave it out."
                break
    return messages


def _is_enforced(condition: Condition, declared: Key, given: Collection[str]) -> bool:
    if condition.waived_by in given:
        return False
    if condition.only_if_typed:
        return any(f"{name}.".startswith(f"{declared.name}.") for name in given)
    return True


def _is_default(config: Config, name: str) -> bool:
    value_in = attrgetter(name)
    try:
        return value_in(config) == value_in(Config())
    except AttributeError:  # It is inside an open map.
        return False
