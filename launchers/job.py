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
from trainers.config.files import expanded
from trainers.config.loading import arguments, grammar, site
from trainers.config.loading.compose import new_folder, to_config, unset_keys
from trainers.config.loading.override_text import storable
from trainers.config.python_objects import PythonObjects
from trainers.config.relevance import harmless_keys, ineffective_keys
from trainers.config.schema import Config, TrainConfig
from trainers.config.secrets import detection, redaction, scrubbing
from trainers.config.stored import from_dict, secrets_of, to_dict
from trainers.planning.layout import check_pairings
from trainers.run import changes, run_files, run_folder
from trainers.run.adapter_base import follow_adapter


@dataclass(frozen=True)
class Job:
    """All that a launcher and its nodes need to know of one run."""

    config: Config
    workdir: str
    overrides: list[str]  # Those of the command line, without the values of secrets.
    notes: dict[str, str]  # Lines for the plan, by their labels.
    flags: list[str] = field(default_factory=list)  # Those of the command line that name config files.
    number: int | None = None  # Its number in a sweep.
    slots: list[int] = field(default_factory=list)  # Which of a node's devices or cores it may use. Empty means all.
    objects: PythonObjects = field(default_factory=PythonObjects)  # Those of `trainers.train`. They are never stored.
    run: str | None = None  # The folder whose stored config the overrides were applied to.
    typed_before: list[str] = field(default_factory=list)  # The keys which that run's own commands have typed.

    @property
    def given(self) -> list[str]:
        """The keys on the command line."""
        return [grammar.key_of(override) for override in self.overrides]

    @property
    def folder(self) -> Path:
        return self.config.folder

    @property
    def python(self) -> str:
        return str(self.config.launcher.python)

    @property
    def ineffective_keys(self) -> dict[str, str]:
        """The keys that have no effect on this job, each with the reason."""
        found = ineffective_keys(self.config, self.given)
        if not self.run:
            return found
        # What is stored has been accepted before.
        return {key: reason for key, reason in found.items() if any(changes.is_among(one, [key]) for one in self.given)}

    def environment(self) -> dict[str, str]:
        """Return this process's variables and the config's secrets, which travel only this way and reach no file."""
        return os.environ | {detection.SECRETS_VARIABLE: json.dumps(secrets_of(self.config))}

    def is_typed(self, variable: str) -> bool:
        """Return whether the command line sets this environment variable for the workers."""
        keys = ("hw.env", f"hw.env.{variable}", f"hw.network_env.{variable}")
        return any(key in keys for key in self.given + self.typed_before)

    def to_json(self) -> dict[str, Any]:
        """Return the job as it is sent and stored. Queued jobs outlive an upgrade, so these names must stay."""
        return {
            "config": to_dict(self.config),
            "workdir": self.workdir,
            "words": self.overrides,
            "notes": self.notes,
            "flags": self.flags,
            "number": self.number,
            "places": self.slots,
            "run": self.run,
            "typed_before": self.typed_before,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Job":
        return cls(
            config=from_dict(redaction.reveal(values["config"])),
            workdir=values["workdir"],
            overrides=values["words"],
            notes=values["notes"],
            flags=values["flags"],
            number=values["number"],
            slots=values["places"],
            run=values.get("run"),
            typed_before=values.get("typed_before", []),
        )


def make_job(
    composed: DictConfig,
    overrides: Sequence[str],
    folder: Path | None = None,
    flags: Sequence[str] = (),
    typed_before: Sequence[str] = (),
) -> Job:
    """Check all that can be checked without the nodes, the model or the data, and write nothing.

    `flags` are Hydra's own, as they were typed. `typed_before` are the keys that a stored config's run has typed.
    """
    given = {grammar.key_of(override) for override in overrides}
    config = to_config(composed)
    unset = unset_keys(composed)
    _choose_length(config.train, given)
    config.optim.drop_adam_defaults(typed={*given, *typed_before})
    if config.command == "evaluate" and not config.data.dataset:  # Either key may name the rows.
        config.data.train = config.data.train or config.data.eval or next(iter(config.eval.sets.values()), None)
        if not config.eval.sets:
            config.data.eval = config.data.eval or config.data.train
    if config.model.lora.init and "model.path" in unset and "model" not in given:
        follow_adapter(config)
    check(config)
    check_pairings(config)
    config.engine.adjustable = [key for key in config.engine.adjustable if key in unset]

    config.output_dir = _absolute(_job_folder(config, folder))
    if config.data.source == "megatron" and not config.data.split and "data.split" not in given:
        config.data.split = _stored_split(config.folder)
    if config.command == "evaluate" and "eval.checkpoint" not in given:
        _require_own_result(config, run=config.folder.parent)

    python = config.launcher.python or sys.executable
    config.launcher.python = _absolute(python) if "/" in python else python  # A bare name is for each node's PATH.
    config.hw.setup_scripts = [_absolute_scripts(entry) for entry in config.hw.setup_scripts]

    secrets = secrets_of(config)
    notes = _plan_notes(config, overrides, given)
    return Job(
        config=config,
        workdir=str(Path.cwd()),
        overrides=[storable(override, secrets) for override in overrides],
        notes={label: scrubbing.scrub(text, secrets) for label, text in notes.items()},
        flags=["=".join(pair) for pair in arguments.config_flags(flags)],
        typed_before=list(typed_before),
    )


def in_sweep(job: Job, number: int) -> Job:
    """Return the job with its number, and with names that keep its logs apart from those of the sweep's other jobs."""
    config = job.config
    sweep_name = job.folder.parent.name
    if config.logger.tensorboard and config.logger.tensorboard.dir:
        config.logger.tensorboard.dir = str(Path(config.logger.tensorboard.dir) / str(number))
    config.wandb.name = f"{config.wandb.name or sweep_name}-{number}"
    config.wandb.group = config.wandb.group or os.environ.get("WANDB_RUN_GROUP") or sweep_name
    return dataclasses.replace(job, number=number)


def _choose_length(train: TrainConfig, given: set[str]) -> None:
    """Leave one of the run's lengths: the one on the command line, or else the last here, since presets set steps."""
    lengths = [name for name in ("steps", "epochs", "tokens") if getattr(train, name) is not None]
    typed = [name for name in lengths if f"train.{name}" in given]
    if len(typed) > 1:
        raise ConfigError(f"train.{typed[0]} and train.{typed[1]} both set the run's length. Give one of them.")
    for name in lengths:
        if name != (typed or lengths)[-1]:
            setattr(train, name, None)


def _job_folder(config: Config, chosen: Path | None) -> Path:
    """Return the folder that the job works in. Other commands than `train` keep out of a run's own logs."""
    named = chosen or config.output_dir
    if config.command == "train":
        return Path(named or new_folder(config.algo.name))
    if named:
        return Path(named) / config.command
    if config.command == "tokenize":  # It leaves its results beside its job's folder.
        return new_folder(config.command) / config.command
    return new_folder(config.command)


def _stored_split(folder: Path) -> list[float] | None:
    """Return the split of the run that is resumed. Release 0.1.0 split a corpus even where data.eval named another."""
    if not run_files.saved_steps(folder):
        return None
    return run_folder.stored_config(folder).get("data", {}).get("split")


def _require_own_result(config: Config, run: Path) -> None:
    """Refuse to evaluate another model in a run's folder, where its score would pass for that of the run."""
    saved = run_files.saved_steps(run)
    if not saved or config.eval.checkpoint:
        return
    for path in (config.model.path, config.model.lora.init):
        if path and Path(path).expanduser().resolve().is_relative_to(run.resolve()):
            return
    raise ConfigError(
        f"{run} holds a run, and this would not score what it has trained. Use `evaluate {run}`, "
        "or add eval.checkpoint=null for an untrained model."
    )


def _plan_notes(config: Config, overrides: Sequence[str], given: set[str]) -> dict[str, str]:
    """Return the plan's lines on where settings have come from, and on those that have no effect."""
    override_of_variable = arguments.from_variables(os.environ, [])
    variables_in_effect = [name for name, override in override_of_variable.items() if override in overrides]
    notes = {
        "no effect": harmless_keys(config, given),
        "site": str(site.path() or ""),
        "from environment": " ".join(f"{name}={os.environ[name]}" for name in variables_in_effect),
    }
    return {label: text for label, text in notes.items() if text}


def _absolute(path: str | Path) -> str:
    return str(expanded(path).absolute())


def _absolute_scripts(entry: Any) -> Any:
    """Return an entry of hw.setup_scripts with absolute paths. It is a path, None, or a list of those."""
    if isinstance(entry, list):
        return [_absolute_scripts(choice) for choice in entry]
    return _absolute(entry) if entry else entry
