"""Hydra's and OmegaConf's errors, as one message that names the key and the fix."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from typing import Any

from hydra.errors import MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from trainers.config.errors import ConfigError
from trainers.config.schema import Config

# What other trainers call our keys.
_ALIASES = {
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "learning_rate": "optim.lr",
    "model_name_or_path": "model.path",
    "num_generations": "rollout.samples",
    "max_completion_length": "rollout.max_new_tokens",
}


def explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.partition("/")
        hint = f" For a hub id or a folder, write model.path={option}." if group == "model" else ""
        return f"{group}={option} does not exist. Choose from {', '.join(error.options)}.{hint}"
    cause: BaseException | None = error
    while cause and not isinstance(cause, ConfigError):
        cause = cause.__cause__ or cause.__context__
    if cause:  # One of our resolvers has raised it.
        return str(cause)
    cause = error
    while cause and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__
    if unknown := re.match(r"Could not override '(.+?)'", str(error)):
        return _unknown(unknown[1])
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and cause.full_key:
        return _unknown(cause.full_key)
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return f"{cause.full_key} is not valid: {str(cause).splitlines()[0].rstrip('.')}."
    return " ".join(str(error).split("\n\n")[0].split()) + (f": {cause}".splitlines()[0] if cause else "")


def _unknown(key: str) -> str:
    known = list(_keys(Config()))
    leaf = key.rpartition(".")[2]
    close = (
        ([_ALIASES[leaf]] if leaf in _ALIASES else [])
        or [other for other in known if other.rpartition(".")[2] == leaf and other != key]
        or difflib.get_close_matches(key, known, n=1)
    )
    hint = f"Did you mean {' or '.join(close)}?" if close else "`--cfg job` lists them all."
    return f"{key} is not a config key. {hint}"


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for name, value in vars(node).items():
        yield prefix + name
        if dataclasses.is_dataclass(value):
            yield from _keys(value, f"{prefix}{name}.")
