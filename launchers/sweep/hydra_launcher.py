"""The Hydra launcher behind -m: checks every job, runs them, and shows how they compare."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher as HydraLauncher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from launchers import preview
from launchers.base import interrupted
from launchers.dispatch import open_launcher
from launchers.job import Job, in_sweep, make_job
from launchers.sweep import ranking, search, space, sweep_folder
from launchers.sweep.comparison import Objective
from launchers.sweep.jobs import PlannedJob, run_all
from launchers.sweep.ranking import Result
from launchers.sweep.study import SecretPlaceholders
from trainers.config import objective
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.loading.grammar import key_of
from trainers.config.loading.override_text import plain, secrets_in, storable
from trainers.config.relevance import refuse_ineffective
from trainers.config.schema import Config
from trainers.config.secrets.redaction import is_secret
from trainers.config.stored import secrets_of
from trainers.config.terminal import escaped

_ADVICE = "Check the swept values and the hydra.sweeper keys."


class SweepLauncher(HydraLauncher):
    """Hydra's sweeper calls `setup` once, and then `launch` for each batch of jobs.

    It tells nobody which batch is the last. So the results are kept on the class, for the command to `conclude`.
    """

    results: ClassVar[list[Result]] = []
    folder: ClassVar[Path | None] = None
    awaits_jobs: ClassVar[bool] = False  # It is true while the sweeper works out its first batch.

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._loader = hydra_context.config_loader
        self._config = config
        self._folder = Path(config.hydra.sweep.dir)
        self._is_search = space.is_search(config)
        self._search_objective: Objective | None = None  # It is chosen with a search's first batch.
        SweepLauncher.folder = self._folder
        SweepLauncher.awaits_jobs = True

        self._space = space.parse(config, self._loader)
        space.refuse_too_many(self._space, is_grid=space.is_grid(config))
        sweep_folder.require_own(self._folder)
        if config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            self._discard_hydras_record()
            first_job = space.first_job(self._space)
            if first_job is not None:  # Hydra composes every job before `launch`, and most mistakes are in all.
                self._make_job(0, first_job)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        SweepLauncher.awaits_jobs = False
        if not job_overrides:
            raise ConfigError(f"The sweep has no jobs. {_ADVICE}")
        batch = [SecretPlaceholders.restore(overrides) for overrides in job_overrides]
        results, planned = self._plan(batch, initial_job_idx)
        if initial_job_idx == 0:
            refuse_ineffective([launcher.job.ineffective_keys for launcher, _ in planned])
        if self._is_search:
            self._set_search_objective(results, batch[0])
        sweep_folder.require_same_jobs(self._folder, results, self._is_search)
        if self._config.dry_run:
            self._preview(planned, results)
            raise SystemExit(0)

        sweep_folder.note_jobs(self._folder, results)
        self.results.extend(results)
        self._run(planned)
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=result.score)
            for overrides, result in zip(job_overrides, results, strict=True)
        ]

    def _discard_hydras_record(self) -> None:
        """Keep Hydra from writing multirun.yaml, which has secrets, and replaces any file of that name."""
        self._scratch = tempfile.TemporaryDirectory(prefix="hydra-trainers-")
        (Path(self._scratch.name) / "multirun.yaml").symlink_to(os.devnull)
        self._config.hydra.sweep.dir = self._scratch.name

    def _plan(self, batch: Sequence[list[str]], first_number: int) -> tuple[list[Result], list[PlannedJob]]:
        """Return a result for each job, and the jobs that are valid."""
        results = []
        planned = []
        for number, overrides in enumerate(batch, first_number):
            try:
                launcher = open_launcher(self._make_job(number, overrides))
            except ConfigError as error:
                if not self._search_objective:
                    raise
                # A search that is under way has drawn a value that is not valid.
                result = Result(number, self._swept_values(overrides, config=None), self._search_objective)
                result.fail(error)
            else:
                config = launcher.job.config
                usual = Objective(objective.metric(config), objective.goal(config))
                result = Result(number, self._swept_values(overrides, config), usual, config=config)
                planned.append(PlannedJob(launcher, result))
            results.append(result)
        return results, planned

    def _make_job(self, number: int, overrides: Sequence[str]) -> Job:
        composed = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(composed):
            composed.hydra.job.num = composed.hydra.job.id = number
            HydraConfig.instance().set_config(composed)  # Values may refer to it, as `${hydra:runtime.cwd}` does.
            del composed["hydra"]
        job = make_job(composed, overrides, self._folder / str(number), sys.argv)
        if self._is_search and job.config.launcher.detach:
            raise ConfigError("A search needs each job's result to choose the next. Leave out launcher.detach.")
        return in_sweep(job, number)

    def _swept_values(self, overrides: Sequence[str], config: Config | None) -> dict[str, str]:
        """Return the values that set a job apart from the others, by their keys, without secrets."""
        fixed_keys = {override.key_or_group for override in self._space if not override.is_sweep_override()}
        secrets = secrets_of(config) if config else secrets_in(overrides)
        values = {}
        for override in filter_overrides(overrides):
            shown = plain(storable(override, secrets))
            if key_of(shown) not in fixed_keys:
                values[key_of(shown)] = shown.partition("=")[2]
        return values

    def _set_search_objective(self, results: Sequence[Result], first_overrides: Sequence[str]) -> None:
        """Give a batch the objective of the whole search."""
        if not self._search_objective:
            configs = [*ranking.configs_of(results), *self._configs_at_extremes(first_overrides)]
            self._search_objective = search.choose_objective(self._config.hydra.sweeper, configs)
        for result in results:
            result.objective = self._search_objective
        search.check_batch(self._search_objective, self.results, results)

    def _configs_at_extremes(self, overrides: Sequence[str]) -> Iterator[Config]:
        """Yield the first job's config with each swept key at its other values, which later trials may draw."""
        for extreme in SecretPlaceholders.restore(list(space.extremes(self._space))):
            others = [override for override in overrides if key_of(override) != key_of(extreme)]
            with contextlib.suppress(ConfigError, HydraException, OmegaConfBaseException):
                yield self._make_job(0, [*others, extreme]).config

    def _preview(self, planned: Sequence[PlannedJob], results: Sequence[Result]) -> None:
        for launcher, result in planned:
            launcher.say(f"\n# === Job {result.number}: {escaped(result.settings)}")
            preview.show(launcher)
        if not self._is_search:
            ranking.choose_objectives(results, have_run=False)
        for remark in ranking.remarks(results):
            print(f"# {remark}")

    def _run(self, planned: Sequence[PlannedJob]) -> None:
        try:
            run_all(planned)
        except KeyboardInterrupt:
            advice = "" if self._is_search else f"To go on, run the same command with output_dir={self._folder}"
            raise KeyboardInterrupt(advice) from None
        finally:
            if not self._is_search:
                ranking.choose_objectives(self.results, have_run=True)
        if self._search_objective:
            search.check_results(self._search_objective, self.results)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turn whatever a sweeper's libraries raise on its settings into a ConfigError."""
    try:
        yield
    except (RunError, HydraException, OmegaConfBaseException):
        raise
    except Exception as error:
        if not SweepLauncher.awaits_jobs:
            raise
        cause = brief(error)
        if is_secret(["error"], cause):  # It may quote a URL.
            cause = type(error).__name__
        raise ConfigError(f"The sweeper cannot start ({cause.rstrip('.')}). {_ADVICE}") from error


def conclude(write_report: Callable[[Path, list[list[str]]], Path]) -> None:
    """Show and write the table of the sweep, if there was one. Raise RunError if any job has failed."""
    results = SweepLauncher.results
    folder = SweepLauncher.folder
    SweepLauncher.results = []
    SweepLauncher.awaits_jobs = False

    if folder and any(result.summary or result.error for result in results):
        table = ranking.table(results)
        print("\n".join(["", *ranking.remarks(results), *ranking.aligned(table)]), flush=True)
        if any(folder.glob("*/metrics.jsonl")):
            report = write_report(folder, ranking.table(results, is_shared=True))
            print(f"Their curves are in {escaped(str(report))}")
        sweep_folder.write_ranking(folder, table)

    failed = [result for result in results if result.error]
    if failed and not interrupted.is_set():
        numbers = ", ".join(str(result.number) for result in failed)
        message = f"{len(failed)} of {len(results)} jobs failed: {numbers}. See above."
        if all(isinstance(result.error, ConfigError) for result in failed):
            raise ConfigError(message)
        raise RunError(message)
