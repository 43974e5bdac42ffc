"""A search's study, which may be stored: it gets no secret, no dry run, and no trial that was scored differently."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from launchers.sweep import comparison, space
from trainers.config.errors import ConfigError
from trainers.config.loading.compose import typed_overrides
from trainers.config.loading.override_text import each_choice, quoted, secrets_in
from trainers.config.schema import Config
from trainers.config.secrets import detection, redaction

_OBJECTIVE_ATTRIBUTE = "hydra-trainers objective"  # Under this name, a stored study keeps what its scores mean.


class StudyGuard(Callback):
    """Keeps secrets out of a stored study, and a dry run too, which would leave trials that never end."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if space.is_search(config):
            SecretPlaceholders.substitute(config)
        if config.dry_run and "storage" in config.hydra.sweeper:
            config.hydra.sweeper.storage = None


class SecretPlaceholders:
    """Optuna stores every override, so it is given a numbered placeholder for each value that holds a secret."""

    _originals: ClassVar[dict[str, str]] = {}  # Each override, by the one that has its placeholder.

    @classmethod
    def substitute(cls, config: DictConfig) -> None:
        """Replace the secrets among the overrides that the sweeper will read."""
        secrets = secrets_in(space.overrides_of(config))
        params = config.hydra.sweeper.get("params") or {}
        for key, value in list(params.items()):
            override = f"{key}={value}"
            if secrets_in([override], secrets):
                params[key] = cls._replace(override, secrets).partition("=")[2]
        config.hydra.overrides.task = [cls._replace(override, secrets) for override in typed_overrides(config.hydra)]

    @classmethod
    def restore(cls, overrides: Sequence[str]) -> list[str]:
        """Return the overrides that the sweeper has drawn, with their secrets."""
        return [cls._originals.get(override, override) for override in overrides]

    @classmethod
    def _replace(cls, override: str, secrets: detection.Secrets) -> str:
        if not secrets_in([override], secrets):
            return override
        values = []
        for number, choice in enumerate(each_choice(override), 1):
            key, _, value = choice.partition("=")
            if secrets_in([choice], secrets):
                value = quoted(f"{detection.HIDDEN} {number}")
                cls._originals[f"{key}={value}"] = choice
            values.append(value)
        return f"{key}={','.join(values)}"


def require_same_objective(sweeper: DictConfig, config: Config, metric: str) -> None:
    """Raise ConfigError if a stored study has trials of earlier commands whose scores mean something else."""
    if not (isinstance(sweeper.get("storage"), str) and sweeper.get("study_name")):
        return
    import optuna

    terms = comparison.meaning(config, metric) | {"sweep.metric": metric}
    masked, _ = redaction.hide(terms)
    current = json.loads(json.dumps(masked))  # In the form in which it would come back from the study.
    study = optuna.load_study(study_name=sweeper.study_name, storage=sweeper.storage)
    stored = comparison.upgraded(study.user_attrs.get(_OBJECTIVE_ATTRIBUTE, current))
    changed = [key for key in stored | current if not redaction.agree(stored.get(key), current.get(key))]
    if changed:
        raise ConfigError(
            f"The study {sweeper.study_name} has trials with another {', '.join(changed)}, so their scores do not "
            "compare with this command's. Restore that, or choose another hydra.sweeper.study_name."
        )
    study.set_user_attr(_OBJECTIVE_ATTRIBUTE, current)
