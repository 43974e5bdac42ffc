"""A job is a checked config with its folder. Any launcher can start one."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from trainers.config.checks import check
from trainers.config.errors import ConfigError
from trainers.config.loading import arguments, site
from trainers.config.loading.compose import new_folder, to_config, unset_keys
from trainers.config.loading.override_text import storable
from trainers.config.python_objects import PythonObjects
from trainers.config.relevance import harmless_keys, ineffective_keys
from trainers.config.schema import Config, TrainConfig
from trainers.config.secrets import detection, redaction, scrubbing
from trainers.config.stored import from_dict, secrets_of, to_dict
from trainers.planning.layout import check_pairings
from trainers.run import run_files, run_folder
from trainers.run.adapter_base import follow_adapter


@dataclass(frozen=True)
class Job:
    config: Config
    workdir: str
    overrides: list[str]  # the command line's overrides, without the values of secrets
    notes: dict[str, str]  # lines for the plan
    flags: list[str] = field(default_factory=list)  # those of the command line that name config files
    number: int | None = None  # in a sweep
    slots: list[int] = field(default_factory=list)  # which of a node's devices, or cores, it may use; by default all
    objects: PythonObjects = field(default_factory=PythonObjects)  # those of `trainers.train`, which are never stored

    @property
    def given(self) -> list[str]:
        """The keys on the command line."""
        return [arguments.key_of(word) for word in self.overrides]

    @property
    def folder(self) -> Path:
        return self.config.folder

    @property
    def python(self) -> str:
        return str(self.config.launcher.python)

    @property
    def ineffective_keys(self) -> dict[str, str]:
        """Those that have no effect on this job, and why."""
        return ineffective_keys(self.config, self.given)

    def environment(self) -> dict[str, str]:
        """The command's own, with the config's secrets. They travel this way alone, and so reach no file."""
        return os.environ | {detection.SECRETS_VARIABLE: json.dumps(secrets_of(self.config))}

    def is_typed(self, variable: str) -> bool:
        return bool({"hw.env", f"hw.env.{variable}", f"hw.network_env.{variable}"} & set(self.given))

    def to_json(self) -> dict[str, Any]:
        stored = vars(self) | {"config": to_dict(self.config)}
        del stored["objects"]
        stored["words"] = stored.pop("overrides")
        stored["places"] = stored.pop("slots")
        return stored

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Job":
        fields = dict(values)
        fields["config"] = from_dict(redaction.reveal(values["config"]))
        fields["overrides"] = fields.pop("words")
        fields["slots"] = fields.pop("places")
        return cls(**fields)


def make_job(
    composed: DictConfig, overrides: Sequence[str], folder: Path | None = None, flags: Sequence[str] = ()
) -> Job:
    """Check all that can be checked without the nodes, the model or the data, and write nothing.

    `flags` are Hydra's own, as they were typed.
    """
    given = {arguments.key_of(override) for override in overrides}
    config = to_config(composed)
    _settle_length(config.train, given)
    if config.command == "evaluate" and not config.data.dataset:  # either names the rows
        config.data.train, config.data.eval = (
            config.data.train or config.data.eval,
            config.data.eval or config.data.train,
        )
    unset = unset_keys(composed)
    if config.model.lora.init and "model.path" in unset and "model" not in given:
        follow_adapter(config)
    check(config)
    check_pairings(config)
    config.engine.adjustable = [key for key in config.engine.adjustable if key in unset]
    config.output_dir = str(_folder(config, folder).expanduser().absolute())
    if config.data.source == "megatron" and not config.data.split and "data.split" not in given:
        config.data.split = _stored_split(config.folder)
    if config.command == "evaluate" and "eval.checkpoint" not in given:
        _require_a_result(config, config.folder.parent)
    python = config.launcher.python or sys.executable
    config.launcher.python = _absolute(python) if "/" in python else python  # a bare name is for each node's PATH
    config.hw.setup_scripts = [_absolute(entry) for entry in config.hw.setup_scripts]

    candidates = arguments.from_variables(os.environ, [])
    notes = {
        "no effect": harmless_keys(config, given),
        "site": str(site.path() or ""),
        "from environment": " ".join(
            f"{name}={os.environ[name]}" for name in candidates if candidates[name] in overrides
        ),
    }
    secrets = secrets_of(config)
    words = [storable(override, secrets) for override in overrides]
    config_flags = ["=".join(pair) for pair in arguments.config_flags(flags)]
    notes = {label: scrubbing.scrub(text, secrets) for label, text in notes.items() if text}
    return Job(config, str(Path.cwd()), words, notes, config_flags)


def in_sweep(job: Job, number: int) -> Job:
    """Keeps the jobs of a sweep apart where they would share a name."""
    config, sweep = job.config, job.folder.parent.name
    if config.logger.tensorboard and config.logger.tensorboard.dir:
        config.logger.tensorboard.dir = str(Path(config.logger.tensorboard.dir) / str(number))
    config.wandb.name = f"{config.wandb.name or sweep}-{number}"
    config.wandb.group = config.wandb.group or os.environ.get("WANDB_RUN_GROUP") or sweep
    return dataclasses.replace(job, number=number)


def _stored_split(folder: Path) -> list[float] | None:
    """Release 0.1.0 split a corpus even where data.eval named another. Such a run goes on over the same windows."""
    stored = run_folder.stored_config(folder) if run_files.saved_steps(folder) else {}
    return stored.get("data", {}).get("split")


def _require_a_result(config: Config, run: Path) -> None:
    """An evaluation in a run's folder would pass for one of what that run has trained."""
    named = [Path(path).expanduser().resolve() for path in (config.model.path, config.model.lora.init) if path]
    is_own = config.eval.checkpoint or any(path.is_relative_to(run.resolve()) for path in named)
    if (saved := run_files.saved_steps(run)) and not is_own:
        raise ConfigError(
            f"{run} holds a run, and this would not score what it has trained. Give the run's model and data keys, "
            f"and eval.checkpoint={run_files.checkpoint_dir(run, saved[-1])}; "
            "or eval.checkpoint=null for an untrained model."
        )


def _folder(config: Config, chosen: Path | None) -> Path:
    if not (named := chosen or config.output_dir):
        named = new_folder(config.algo.name if config.command == "train" else config.command)
        if config.command != "tokenize":  # which leaves its results beside its job's folder
            return named
    return Path(named) if config.command == "train" else Path(named) / config.command  # never among a run's own logs


def _absolute(path: Any) -> Any:
    return (
        [_absolute(one) for one in path] if isinstance(path, list) else path and str(Path(path).expanduser().absolute())
    )


def _settle_length(train: TrainConfig, given: set[str]) -> None:
    """Leave one of steps and epochs: the one on the command line, else epochs, which no preset sets."""
    if train.steps is None or train.epochs is None:
        return
    if {"train.steps", "train.epochs"} <= given:
        raise ConfigError("train.steps and train.epochs both set the run's length. Give one of them.")
    if "train.steps" in given:
        train.epochs = None
    else:
        train.steps = None
