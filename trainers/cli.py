"""The command: Hydra composes the config, and a launcher starts the workers."""

import contextlib
import os
import sys
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.trainers_launcher import TrainersLauncher
from launchers import preview
from launchers.dispatch import open_launcher
from launchers.external import refuse_under_torchrun
from launchers.job import make_job
from launchers.node.hardware import PROFILES
from launchers.sweep import hydra_launcher as sweep
from trainers.acceptance import command as acceptance
from trainers.config import hidden
from trainers.config.errors import ConfigError, RunError
from trainers.config.loading import arguments, compose, printout, user_files
from trainers.config.loading.explain import explain
from trainers.config.loading.usage import CONF_DIR
from trainers.config.loading.words import escaped_lines, secrets_in
from trainers.config.relevance import refuse_idle
from trainers.reporting.report import write_sweep


def run(argv: list[str]) -> None:
    secrets: hidden.Secrets = []
    try:
        typed = arguments.parse(argv)
        with contextlib.suppress(HydraException):  # Hydra will name the override that it cannot read.
            secrets = secrets_in(typed.overrides)
        with printout.without_secrets(typed, secrets):
            _run_hydra(typed)
    except RunError as error:
        error.args = (escaped_lines(hidden.scrub(str(error), secrets)),)  # It may quote any value.
        raise


def _run_hydra(typed: arguments.Arguments) -> None:
    variables = arguments.from_variables(os.environ, typed.overrides)
    if "hydra/sweeper=optuna" in typed.overrides:
        # It would minimize, and most objectives here are rewards.
        typed.overrides.insert(0, "hydra.sweeper.direction=${sweep_goal:}")
    sys.argv[1:] = [*variables.values(), *typed.overrides, *typed.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, where it would print and exit
    compose.register()
    for plugin in (TrainersLauncher, user_files.UserFiles, user_files.UserFilesFirst):
        Plugins.instance().register(plugin)  # an editable install hides the launcher from Hydra's scan
    errors: list[Exception] = []
    try:
        with sweep.explaining():
            with_config = hydra.main(str(CONF_DIR), "config", version_base="1.3")
            with_config(lambda composed: _single_run(composed, typed.is_acceptance, errors))()
        if errors:
            raise errors[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(explain(error)) from error
    except yaml.MarkedYAMLError as error:
        raise ConfigError(
            f"A config file is not valid YAML: {error.problem}, {str(error.problem_mark).strip()}."
        ) from None
    finally:
        sweep.conclude(write_sweep)


def _single_run(composed: DictConfig, is_acceptance: bool, errors: list[Exception]) -> None:
    """Hydra calls a launcher plugin only under -m, so a single run makes the plugin's calls itself."""
    settings = HydraConfig.get()
    try:
        folder = None if settings.run.dir == "." or composed.output_dir else Path(settings.run.dir)
        job = make_job(composed, compose.typed_overrides(settings), folder)
        refuse_under_torchrun(job)
        refuse_idle([job.idle_keys])
        if typed := [key for key in job.given if key.startswith("sweep.")]:
            raise ConfigError(f"{typed[0]} has no effect without a sweep. Add -m, or leave it out.")
        if job.config.hw.vendor == "auto":
            _warn_of_unused_profiles()
        if is_acceptance:
            acceptance.run(job, compose.typed_overrides(settings))
            return
        launcher = open_launcher(job)
        if job.config.dry_run:
            preview.show(launcher)
        else:
            launcher.run()
    except Exception as error:
        errors.append(error)  # raised from here, it would make Hydra print the command line, secrets and all


def _warn_of_unused_profiles() -> None:
    """Under hw=auto each node chooses a profile, and only the built-in ones are sure to be there."""
    folder = user_files.folder()
    for name in PROFILES.values():
        if folder and (folder / "hw" / f"{name}.yaml").exists():
            print(f"warning: hw=auto takes only built-in profiles. To use yours, add hw={name}.", file=sys.stderr)
