"""The command: Hydra composes the config, and a launcher starts the workers."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.trainers_launcher import TrainersLauncher
from launchers import preview, sweep
from launchers.dispatch import open_launcher
from launchers.external import refuse_under_torchrun
from launchers.job import make_job
from trainers.acceptance import command as acceptance
from trainers.config import arguments, compose
from trainers.config.errors import ConfigError
from trainers.config.explain import explain
from trainers.config.relevance import refuse_idle
from trainers.config.usage import CONF_DIR
from trainers.reporting.report import write_sweep


def run(argv: list[str]) -> None:
    typed = arguments.parse(argv)
    variables = arguments.from_variables(os.environ, typed.overrides)
    if "hydra/sweeper=optuna" in typed.overrides:  # it would minimize, and most objectives here are rewards
        typed.overrides.insert(0, "hydra.sweeper.direction=${sweep_goal:}")
    sys.argv[1:] = [*variables.values(), *typed.overrides, *typed.flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, where it would print and exit
    compose.register()
    _warn_of_shadowed(typed.flags)
    Plugins.instance().register(TrainersLauncher)  # an editable install hides it from Hydra's scan
    errors: list[Exception] = []
    try:
        with sweep.explaining():
            with_config = hydra.main(str(CONF_DIR), "config", version_base="1.3")
            with_config(lambda composed: _single_run(composed, typed.is_acceptance, errors))()
        if errors:
            raise errors[0]
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(explain(error)) from error
    finally:
        sweep.conclude(write_sweep)


def _warn_of_shadowed(flags: list[str]) -> None:
    """Hydra looks in the package first, and says nothing of the user's file with the same name."""
    for folder in (Path(value) for flag, value in arguments.config_flags(flags) if flag in ("--config-dir", "-cd")):
        for file in (file for file in folder.rglob("*.yaml") if (CONF_DIR / file.relative_to(folder)).exists()):
            print(f"warning: {file} is ignored, since a built-in file has its name. Rename it.", file=sys.stderr)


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
