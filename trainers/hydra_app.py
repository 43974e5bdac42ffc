"""The command as a Hydra application, which reads Hydra's flags, and runs either one job or a sweep."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from hydra_plugins.trainers_launcher import TrainersLauncher
from launchers.sweep import hydra_launcher
from trainers import launch
from trainers.config.groups import CONF_DIR
from trainers.config.loading import compose, printout, user_files
from trainers.config.loading.arguments import Arguments
from trainers.config.secrets.detection import Secrets

# It is set here so that it also holds under a user's copy of conf/config.yaml, from whichever release.
_STUDY_GUARD = "++hydra.callbacks.dry_run._target_=launchers.sweep.study.StudyGuard"


def run(typed: Arguments, secrets: Secrets) -> None:
    """Hand the command line to Hydra. What that prints has none of the `secrets`."""
    overrides = typed.overrides
    if "hydra/sweeper=optuna" in overrides:
        # It would minimize, and most objectives here are rewards.
        overrides = ["hydra.sweeper.direction=${sweep_goal:}", *overrides]
    sys.argv[1:] = [_STUDY_GUARD, *launch.with_variables(overrides), *typed.flags]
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
        with printout.without_secrets(typed, secrets), hydra_launcher.explaining():
            main()
    finally:
        hydra_launcher.conclude(_write_sweep_report)
    if errors:
        raise errors[0]


def _run_single_job(composed: DictConfig, typed: Arguments) -> None:
    """Hydra calls a launcher plugin only under -m, so a single run goes to its launcher from here."""
    job = launch.single_job(composed, typed.flags)
    if typed.is_acceptance:
        from trainers.acceptance import command as acceptance

        acceptance.run(job, compose.typed_overrides(HydraConfig.get()))
    else:
        launch.run_job(job)


def _write_sweep_report(folder: Path, table: list[list[str]]) -> Path:
    from trainers.reporting.report import write_sweep  # NumPy and Jinja would delay the message for a mistake.

    return write_sweep(folder, table)
