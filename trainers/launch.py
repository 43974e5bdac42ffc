"""Starting one run, which the command and `trainers.train` both do in this way."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from launchers import preview
from launchers.dispatch import open_launcher
from launchers.external import refuse_under_torchrun
from launchers.job import Job, make_job
from launchers.node.hardware import PROFILES
from trainers.config.errors import ConfigError, RunError
from trainers.config.groups import CONF_DIR
from trainers.config.loading import arguments, compose, user_files
from trainers.config.loading.explain import explain
from trainers.config.loading.override_text import secrets_in
from trainers.config.relevance import refuse_ineffective
from trainers.config.secrets import detection, scrubbing
from trainers.config.terminal import escaped_lines

_HYDRA_LOCK = threading.Lock()  # Hydra keeps a job's settings in a singleton, and calls may come from threads.


def parse(argv: Sequence[str]) -> arguments.Arguments:
    """Return a command line in Hydra's grammar. An error quotes no secret of it."""
    with explaining_errors(arguments.Arguments(flags=[], overrides=[])):
        return arguments.parse(argv)


def run_job(job: Job) -> None:
    """Run the job to its end with the launcher that it names, or under `dry_run` show what that would start."""
    launcher = open_launcher(job)
    if job.config.dry_run:
        preview.show(launcher)
    else:
        launcher.run()


def compose_job(typed: arguments.Arguments, needs_own_folder: bool = False) -> Job:
    """Return the job that a command line describes.

    The caller may be a Hydra application itself, so this neither reads `sys.argv` nor initializes Hydra.
    It `needs_own_folder` if it will read the results, and so cannot leave the choice of a folder to the workers.
    """
    with _HYDRA_LOCK:
        composed = compose_files(with_variables(typed.overrides), typed.flags)
        if needs_own_folder and composed.launcher.name == "external" and not composed.output_dir:
            raise ConfigError("Under launcher=external, each process would choose another folder. Give output_dir.")
        callers_settings = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(composed)
        try:
            with open_dict(composed):
                del composed["hydra"]
            return single_job(composed, typed.flags)
        finally:
            HydraConfig.instance().cfg = callers_settings


def with_variables(overrides: Sequence[str]) -> list[str]:
    """Return the overrides, after those that the variables of launch scripts stand for."""
    return [*arguments.from_variables(os.environ, overrides).values(), *overrides]


def compose_files(overrides: list[str], flags: Sequence[str]) -> DictConfig:
    """Return what Hydra composes from conf/, the user's own files and the site's."""
    compose.register()
    setup_globals()
    search_path = create_config_search_path(str(CONF_DIR))
    config_dir = user_files.folder(flags)
    if config_dir:
        if not config_dir.is_dir():
            raise ConfigError(f"--config-dir {config_dir} is not a folder.")
        Plugins.instance().register(user_files.UserFiles)
        user_files.put_first(search_path, config_dir)
    return ConfigLoaderImpl(search_path).load_configuration("config", overrides, RunMode.RUN, from_shell=False)


def single_job(composed: DictConfig, flags: Sequence[str]) -> Job:
    """Return the checked job of a run that is not part of a sweep."""
    settings = HydraConfig.get()
    uses_hydras_folder = settings.run.dir != "." and not composed.output_dir
    folder = Path(settings.run.dir) if uses_hydras_folder else None
    job = make_job(composed, compose.typed_overrides(settings), folder, flags)
    check_single(job)
    return job


def check_single(job: Job) -> None:
    """Raise ConfigError for what is a mistake only outside a sweep."""
    refuse_under_torchrun(job)
    refuse_ineffective([job.ineffective_keys])
    for key in job.given:
        if key.startswith("sweep."):
            raise ConfigError(f"{key} has no effect without a sweep. Add -m, or leave it out.")
    if job.config.hw.vendor == "auto":
        _warn_of_unused_profiles(user_files.folder(job.flags))


@contextlib.contextmanager
def explaining_errors(typed: arguments.Arguments) -> Iterator[detection.Secrets]:
    """Give the secrets among the overrides, and turn an error into one message that has none of them."""
    secrets: detection.Secrets = []
    with contextlib.suppress(HydraException):  # Hydra will name the override that it cannot read.
        secrets = secrets_in(typed.overrides)
    try:
        try:
            yield secrets
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(explain(error)) from None
        except yaml.MarkedYAMLError as error:
            where = str(error.problem_mark).strip()
            raise ConfigError(f"A config file is not valid YAML: {error.problem}, {where}.") from None
    except RunError as error:
        error.args = (escaped_lines(scrubbing.scrub(str(error), secrets)),)  # It may quote any value.
        raise error from None  # So may its causes, which a script's traceback would show.


def _warn_of_unused_profiles(config_dir: Path | None) -> None:
    """Under hw=auto each node chooses a profile, and only the built-in ones are sure to be there."""
    for name in PROFILES.values():
        if config_dir and (config_dir / "hw" / f"{name}.yaml").exists():
            print(f"warning: hw=auto takes only built-in profiles. To use yours, add hw={name}.", file=sys.stderr)
