"""The command. Hydra reads its flags, and runs either one job or a sweep."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from hydra_plugins.trainers_launcher import TrainersLauncher
from launchers.sweep import hydra_launcher
from trainers import launch, reopen
from trainers.acceptance import command as acceptance
from trainers.config.errors import ConfigError
from trainers.config.groups import CONF_DIR
from trainers.config.loading import arguments, compose, printout, user_files
from trainers.reporting.comparison import write_report
from trainers.reporting.report import write_sweep

# It is set here so that it also holds under a user's copy of conf/config.yaml, from whichever release.
_STUDY_GUARD = "++hydra.callbacks.dry_run._target_=launchers.sweep.study.StudyGuard"


def run(argv: list[str]) -> None:
    """Run a command line. A mistake or a failure raises RunError."""
    if argv[:1] == ["report"]:
        _report(argv[1:])
        return
    typed = launch.parse(argv)
    with launch.explaining_errors(typed) as secrets, printout.without_secrets(typed, secrets):
        if typed.run:
            with reopen.job_of(typed) as job:
                launch.run_job(job)
        else:
            _run_hydra(typed)


def _report(words: list[str]) -> None:
    """`report RUN... [to=FILE]` only reads folders, so it is no job and has no config."""
    runs = []
    to = None
    for word in words:
        key, equals, value = word.removeprefix("--").partition("=")
        if Path(word).is_dir() or not (equals or word.startswith("-")):
            runs.append(Path(word))
        elif key == "to" and value and not to:
            to = Path(value)
        else:
            raise ConfigError(f"`report` takes the folders of runs and one to=FILE, and cannot read `{key}`.")
    print(f"The report is in {write_report(runs, to)}")


def _run_hydra(typed: arguments.Arguments) -> None:
    variables = arguments.from_variables(os.environ, typed.overrides)
    if "hydra/sweeper=optuna" in typed.overrides:
        # It would minimize, and most objectives here are rewards.
        typed.overrides.insert(0, "hydra.sweeper.direction=${sweep_goal:}")
    sys.argv[1:] = [_STUDY_GUARD, *variables.values(), *typed.overrides, *typed.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit.
    compose.register()
    for plugin in (TrainersLauncher, user_files.UserFiles, user_files.UserFilesFirst):
        Plugins.instance().register(plugin)  # An editable install hides the launcher from Hydra's scan.

    errors: list[Exception] = []

    @hydra.main(str(CONF_DIR), "config", version_base="1.3")
    def main(composed: DictConfig) -> None:
        try:
            _run_single_job(composed, typed)
        except Exception as error:
            errors.append(error)  # Raised from here, it would make Hydra print the command line, secrets and all.

    try:
        with hydra_launcher.explaining():
            main()
    finally:
        hydra_launcher.conclude(write_sweep)
    if errors:
        raise errors[0]


def _run_single_job(composed: DictConfig, typed: arguments.Arguments) -> None:
    """Hydra calls a launcher plugin only under -m, so a single run goes to its launcher from here."""
    job = launch.single_job(composed, typed.flags)
    if typed.is_acceptance:
        acceptance.run(job, compose.typed_overrides(HydraConfig.get()))
    else:
        launch.run_job(job)
