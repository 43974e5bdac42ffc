"""A search's study, which may be stored: it gets no secret, no dry run, and no trial that was scored differently."""

import json
from collections.abc import Sequence
from typing import ClassVar

from omegaconf import DictConfig

from launchers.sweep import comparison, space
from trainers.config import hidden
from trainers.config.errors import ConfigError
from trainers.config.loading.compose import typed_overrides
from trainers.config.loading.words import each_choice, quoted, secrets_in
from trainers.config.schema import Config

_MEANING = "hydra-trainers objective"  # the name of our attribute of a study


class SecretPlaceholders:
    """Optuna stores every override, so it is given a numbered stand-in for each value that holds a secret."""

    _true: ClassVar[dict[str, str]] = {}  # each override, by the one that stands in for it

    @classmethod
    def substitute(cls, config: DictConfig) -> None:
        secrets = secrets_in(space.overrides_of(config))
        params = config.hydra.sweeper.get("params") or {}
        for key, value in list(params.items()):
            override = f"{key}={value}"
            if secrets_in([override], secrets):
                params[key] = cls._replace(override, secrets).partition("=")[2]
        config.hydra.overrides.task = [cls._replace(override, secrets) for override in typed_overrides(config.hydra)]

    @classmethod
    def restore(cls, overrides: Sequence[str]) -> list[str]:
        return [cls._true.get(override, override) for override in overrides]

    @classmethod
    def _replace(cls, override: str, secrets: hidden.Secrets) -> str:
        if not secrets_in([override], secrets):
            return override
        values = []
        for number, choice in enumerate(each_choice(override), 1):
            key, _, value = choice.partition("=")
            if secrets_in([choice], secrets):
                value = quoted(f"{hidden.HIDDEN} {number}")
                cls._true[f"{key}={value}"] = choice
            values.append(value)
        return f"{key}={','.join(values)}"


def require_same_objective(sweeper: DictConfig, config: Config, metric: str) -> None:
    """A stored study compares this command's trials with those of earlier commands."""
    if not (isinstance(sweeper.get("storage"), str) and sweeper.get("study_name")):
        return
    import optuna

    terms = comparison.meaning(config, metric) | {"sweep.metric": metric}
    now = json.loads(json.dumps(hidden.hide(terms)[0]))
    study = optuna.load_study(study_name=sweeper.study_name, storage=sweeper.storage)
    was = study.user_attrs.get(_MEANING, now)
    if changed := [key for key in was | now if not hidden.agree(was.get(key), now.get(key))]:
        raise ConfigError(
            f"The study {sweeper.study_name} has trials with another {', '.join(changed)}, so their scores do not "
            "compare with this command's. Restore that, or choose another hydra.sweeper.study_name."
        )
    study.set_user_attr(_MEANING, now)
