"""A resume that leaves out what was typed before would go on with a default in its place, so it is refused."""

from collections.abc import Collection

from trainers.config.errors import ConfigError
from trainers.config.schema import KEYS, Config
from trainers.config.secrets.redaction import is_marked
from trainers.run import changes, command_log, run_files, run_folder
from trainers.run.changes import Settings

_OPTION_KEYS = {group: f"{group}.name" for group in ("algo", "optim", "reward", "rollout")}  # These name its option.
_LONGEST_SHOWN_VALUE = 100


def refuse_forgotten(config: Config, typed: Collection[str]) -> None:
    """Raise ConfigError if the folder's run was started with something that `typed` lacks, and that still matters.

    `typed` are the keys, groups and flags of this command.
    """
    folder = config.folder
    if not run_files.saved_steps(folder):
        return
    was = changes.settings(run_folder.stored_config(folder))
    now = changes.settings(config)
    unasked_changes = [key for key in changes.changed(was, now) if not _is_asked_for(key, typed, was, now)]
    unchanged_groups = [group for group, key in _OPTION_KEYS.items() if was.get(key) == now[key]]
    typed_before = command_log.typed_keys(folder) or unasked_changes  # With no log, any key may have been typed.
    left_out = [name for name in typed_before if name not in typed and name not in unchanged_groups]
    forgotten = [name for name in left_out if any(_may_set(name, key) for key in unasked_changes)]
    if not forgotten:
        return

    shown = ", ".join(_with_value(name, was) for name in forgotten)
    secrets = [key for key in unasked_changes if is_marked(was.get(key))]
    advice = f" No file keeps a secret, so type the whole value of {', '.join(secrets)}." if secrets else ""
    raise ConfigError(
        f"{folder} was started with {shown}, which this command leaves out. Type them again to go on as before, "
        f"or type new values to change them. {run_files.command_log(folder)} has each command, and `resume {folder}` "
        f"needs none of them.{advice}"
    )


def _is_asked_for(key: str, typed: Collection[str], was: Settings, now: Settings) -> bool:
    """Return whether the command names the key, a map that holds it, or another option of its group."""
    if key in changes.LENGTH:
        return any(length in typed for length in changes.LENGTH)
    group = key.partition(".")[0]
    option_key = _OPTION_KEYS.get(group)
    if option_key and group in typed and was.get(option_key) != now.get(option_key):
        return True
    return key in typed or changes.is_among(key, [name for name in typed if "." in name])


def _may_set(name: str, key: str) -> bool:
    """Return whether what was typed under this name may have set the key.

    A key or a group sets what is within it. A recipe, or a flag that names config files, may set anything.
    """
    block = name.replace("/", ".")
    is_in_schema = block.partition(".")[0] in KEYS
    return changes.is_among(key, [block]) or not is_in_schema


def _with_value(name: str, was: Settings) -> str:
    """Return the key or group with the value that it had, if that is known and short."""
    value = was.get(_OPTION_KEYS.get(name, name))
    if value is None or len(str(value)) > _LONGEST_SHOWN_VALUE:
        return name
    return f"{name}={value}"
