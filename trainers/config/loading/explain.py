"""Hydra's and OmegaConf's errors, as one message that names the key and the fix."""

import difflib
import re
from collections.abc import Sequence

from hydra.errors import MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from trainers.config.errors import ConfigError
from trainers.config.groups import options_of
from trainers.config.loading.other_trainers import answer_to
from trainers.config.schema import KEYS


def explain(error: BaseException) -> str:
    """Return the message for an error that arose while a config was composed or resolved."""
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        return _unknown_option(error.missing_cfg_file, error.options)

    ours = _our_error_behind(error)
    if ours:
        return str(ours)
    override = re.match(r"Could not override '(?P<key>.+?)'", str(error))
    if override:
        return _unknown_key(override["key"])

    cause = _omegaconf_error_behind(error)
    first_paragraph = " ".join(str(error).split("\n\n")[0].split())
    if cause is None:
        return first_paragraph
    if not cause.full_key:
        return first_paragraph + f": {cause}".splitlines()[0]
    if isinstance(cause, ConfigKeyError | ConfigAttributeError):
        return _unknown_key(cause.full_key)
    if cause.full_key in KEYS and KEYS[cause.full_key].is_map:
        return f"{cause.full_key} is a map, set as {cause.full_key}.KEY=VALUE. {KEYS[cause.full_key].description}"
    return f"{cause.full_key} is not valid: {str(cause).splitlines()[0].rstrip('.')}."


def _our_error_behind(error: BaseException | None) -> ConfigError | None:
    """Return the error of one of our resolvers, which OmegaConf wraps in its own."""
    while error is not None and not isinstance(error, ConfigError):
        error = error.__cause__ or error.__context__
    return error


def _omegaconf_error_behind(error: BaseException | None) -> OmegaConfBaseException | None:
    while error is not None and not isinstance(error, OmegaConfBaseException):
        error = error.__cause__
    return error


def _unknown_option(path: str, options: Sequence[str]) -> str:
    if path == "hydra/sweeper/optuna":
        return 'hydra/sweeper=optuna needs its plugin. In a clone of the project, run `pip install ".[optuna]"`.'
    group, _, option = path.partition("/")  # The option may be a hub id, which has a slash of its own.
    if not (options_of(group) and set(options_of(group)) <= set(options)):  # It is a group within that one.
        group, _, option = path.rpartition("/")
    hint = f" For a hub id or a folder, write model.path={option}." if group == "model" else ""
    return f"{group}={option} does not exist. Choose from {', '.join(options)}.{hint}"


def _unknown_key(key: str) -> str:
    suggestions = _keys_like(key)
    hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else "`--cfg job` lists them all."
    return f"{key} is not a config key. {hint}"


def _keys_like(key: str) -> list[str]:
    last_name = key.rpartition(".")[2]
    others = [name for name in KEYS if name != key]
    in_other_blocks = [name for name in others if name.rpartition(".")[2] == last_name and ".needs." not in name]
    answer = answer_to(last_name)
    if answer and not in_other_blocks:  # It is another trainer's name, in one of our blocks.
        return [answer]
    return in_other_blocks or difflib.get_close_matches(key, others, n=1)
