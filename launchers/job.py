"""A job is a checked config with its folder and environment. Any launcher can start one."""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from launchers import hardware
from trainers.config import arguments, handoff
from trainers.config.checks import check
from trainers.config.compose import new_folder, to_config
from trainers.config.errors import ConfigError
from trainers.config.relevance import idle_keys
from trainers.config.schema import Config, TrainConfig
from trainers.config.targets import load_target


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    python: str
    env: dict[str, str]  # added to the launcher's own
    variables: list[str]  # `NAME=value` of each environment variable that set a key
    idle_keys: dict[str, str]  # those that have no effect on this job, and why


def make_job(composed: DictConfig, overrides: Sequence[str], folder: Path | None = None) -> Job:
    """Check all that can be checked without the model or the data. Writes nothing."""
    given = {arguments.key_of(override) for override in overrides}
    python = _interpreter(composed.launcher.python)
    if composed.hw.device == "auto":
        hardware.detect(composed.hw, python)
    config = to_config(composed)
    _settle_length(config.train, given)
    check(config)
    hardware.check_devices(config.hw, python)

    folder = Path(folder or config.output_dir or new_folder(config.algo.name)).expanduser().absolute()
    config.output_dir = str(folder)
    candidates = arguments.from_variables(os.environ, [])
    variables = [f"{name}={os.environ[name]}" for name, item in candidates.items() if item in overrides]
    return Job(config, folder, python, hardware.environment(config.hw, given), variables, idle_keys(config, given))


def start(job: Job) -> None:
    """Run the job to its end. Raises RunError if it fails."""
    is_new = not job.folder.exists()
    with _claim(job.folder):
        handoff.write_job(job.folder, job.config, job.variables)
        try:
            load_target("launcher._target_", job.config.launcher._target_)(job)
        except ConfigError:
            if is_new and not (job.folder / "config.yaml").exists():
                shutil.rmtree(job.folder)  # the run never began, so a typo leaves no folder behind
            raise


def _interpreter(chosen: str | None) -> str:
    if chosen is None:
        return sys.executable
    if not (found := shutil.which(Path(chosen).expanduser())):
        raise ConfigError(f"launcher.python={chosen} is not a program. Correct it, or the PYTHON variable.")
    return found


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


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[None]:
    logs = handoff.logs_dir(folder)
    try:
        logs.mkdir(parents=True, exist_ok=True)
        lock = (logs / "launcher.lock").open("w")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(f"Another run is using {folder}. Stop it, or choose another output_dir.") from None
        yield
