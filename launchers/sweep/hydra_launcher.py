"""The Hydra launcher behind -m: checks every job, runs them, and shows how they compare."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher as HydraLauncher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from launchers import preview
from launchers.base import Launcher, interrupted
from launchers.dispatch import open_launcher
from launchers.job import Job, in_sweep, make_job
from launchers.sweep import comparison, space, study, sweep_folder
from launchers.sweep.comparison import Objective
from launchers.sweep.jobs import run_all
from launchers.sweep.ranking import Result, aligned, table
from trainers.config import objective
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.hidden import is_secret
from trainers.config.loading.arguments import key_of
from trainers.config.loading.compose import secrets_of
from trainers.config.loading.words import escaped, plain, secrets_in, storable
from trainers.config.relevance import refuse_idle
from trainers.config.schema import Config

_ADVICE = "Check the swept values and the hydra.sweeper keys."


class SweepLauncher(HydraLauncher):
    # A sweeper may launch many batches, and tells nobody of the last. The command calls `conclude`.
    results: ClassVar[list[Result]] = []
    folder: ClassVar[Path | None] = None
    awaits_jobs: ClassVar[bool] = False  # while the sweeper works out its first

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._loader, self._config = hydra_context.config_loader, config
        self._folder = SweepLauncher.folder = Path(config.hydra.sweep.dir)
        self._searched: Objective | None = None  # what a search optimizes, from its first batch to its last
        SweepLauncher.awaits_jobs = True
        sweeper = config.hydra.sweeper
        self._space = space.parse(config, self._loader)
        has_grid_sampler = "GridSampler" in (sweeper.get("sampler") or {}).get("_target_", "")
        space.refuse_too_many(self._space, is_grid=has_grid_sampler or not _is_search(config))
        sweep_folder.require_own(self._folder)
        if sweeper._target_.endswith(".BasicSweeper"):
            self._discard_record()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        SweepLauncher.awaits_jobs = False
        if not job_overrides:
            raise ConfigError(f"The sweep has no jobs. {_ADVICE}")
        batch = [study.SecretPlaceholders.restore(overrides) for overrides in job_overrides]
        results, planned = self._plan(batch, initial_job_idx)
        if not initial_job_idx:
            refuse_idle([launcher.job.idle_keys for launcher, _ in planned])
        if _is_search(self._config):
            self._steer(results, batch[0])
        sweep_folder.require_same_jobs(self._folder, results, _is_search(self._config))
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

    def _discard_record(self) -> None:
        """Hydra writes multirun.yaml, secrets and all, over any file of that name. Each job has its config.yaml."""
        self._scratch = tempfile.TemporaryDirectory(prefix="hydra-trainers-")
        (Path(self._scratch.name) / "multirun.yaml").symlink_to(os.devnull)
        self._config.hydra.sweep.dir = self._scratch.name

    def _plan(self, batch: Sequence[list[str]], first: int) -> tuple[list[Result], list[tuple[Launcher, Result]]]:
        """Return a result for each job, and a launcher for each that is valid."""
        results, planned = [], []
        for number, overrides in enumerate(batch, first):
            try:
                launcher = open_launcher(self._job(number, overrides))
            except ConfigError as error:
                if not self._searched:
                    raise
                results.append(Result(number, self._swept(overrides, None), self._searched))
                results[-1].fail(error)  # A search has drawn a value that is not valid.
                continue
            config = launcher.job.config
            usual = Objective(objective.metric(config), objective.goal(config))
            results.append(Result(number, self._swept(overrides, config), usual, config=config))
            planned.append((launcher, results[-1]))
        return results, planned

    def _preview(self, planned: Sequence[tuple[Launcher, Result]], results: Sequence[Result]) -> None:
        for launcher, result in planned:
            launcher.say(f"\n# === Job {result.number}: {escaped(result.settings)}")
            preview.show(launcher)
        if not self._searched:
            _settle_objectives(results, have_run=False)
        for remark in _remarks(results):
            print(f"# {remark}")

    def _run(self, planned: Sequence[tuple[Launcher, Result]]) -> None:
        try:
            run_all(planned)
        except KeyboardInterrupt:
            advice = "" if self._searched else f"To go on, run the same command with output_dir={self._folder}"
            raise KeyboardInterrupt(advice) from None
        finally:
            if not self._searched:
                _settle_objectives(self.results, have_run=True)
        if self._searched:
            finished = [result for result in self.results if result.has_finished]
            self._require_comparable(self._searched, finished, have_run=True)
            if missing := _missing_metric(self.results):
                raise ConfigError(missing)

    def _job(self, number: int, overrides: Sequence[str]) -> Job:
        composed = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(composed):
            del composed["hydra"]
        job = in_sweep(make_job(composed, overrides, self._folder / str(number), sys.argv), number)
        if _is_search(self._config) and job.config.launcher.detach:
            raise ConfigError("A search needs each job's result to choose the next. Leave out launcher.detach.")
        return job

    def _steer(self, results: Sequence[Result], overrides: Sequence[str]) -> None:
        """Give a batch of a search the objective of the whole, which it cannot do without."""
        if not self._searched:
            configs = [*_configs(results), *self._extremes(overrides)]
            chosen = comparison.choose(configs, have_run=False)
            if chosen.obstacle:
                raise ConfigError(f"The search has nothing to go by. {chosen.obstacle}")
            if chosen.goal not in str(self._config.hydra.sweeper.direction):
                raise ConfigError(
                    f"The sweeper would not {chosen.goal} {chosen.metric}. "
                    f"Set hydra.sweeper.direction={chosen.goal}, or change sweep.goal."
                )
            study.require_same_objective(self._config.hydra.sweeper, configs[0], chosen.metric)
            self._searched = chosen
        for result in results:
            result.objective = self._searched
        self._require_comparable(self._searched, [*self.results, *results], have_run=False)

    def _extremes(self, overrides: Sequence[str]) -> Iterator[Config]:
        """Yield the first job's config with each swept key at its other values, which later trials may draw."""
        for other in study.SecretPlaceholders.restore(list(space.extremes(self._space))):
            kept = [override for override in overrides if key_of(override) != key_of(other)]
            with contextlib.suppress(ConfigError, HydraException, OmegaConfBaseException):
                yield self._job(0, [*kept, other]).config

    def _require_comparable(self, searched: Objective, results: Sequence[Result], have_run: bool) -> None:
        """A custom search space shows only as it is drawn from, and a hub model's tokenizer once it is fetched."""
        configs = _configs(results)
        if configs and (problem := comparison.difference(configs, searched.metric, have_run)):
            for result in self.results:
                result.objective = dataclasses.replace(searched, obstacle=problem)
            raise ConfigError(f"The search cannot go on. {problem} Fix that setting, and search over the others.")

    def _swept(self, overrides: Sequence[str], config: Config | None) -> dict[str, str]:
        fixed = {override.key_or_group for override in self._space if not override.is_sweep_override()}
        secrets = secrets_of(config) if config else secrets_in(overrides)
        words = [plain(storable(override, secrets)) for override in filter_overrides(overrides)]
        return {key_of(word): word.partition("=")[2] for word in words if key_of(word) not in fixed}


class StudyGuard(Callback):
    """Keeps secrets out of a stored study, and a dry run too, which would leave trials that never end."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if _is_search(config):
            study.SecretPlaceholders.substitute(config)
        if config.dry_run and "storage" in config.hydra.sweeper:
            config.hydra.sweeper.storage = None


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """A sweeper refuses its settings with whatever its libraries raise."""
    try:
        yield
    except (RunError, HydraException, OmegaConfBaseException):
        raise
    except Exception as error:
        if not SweepLauncher.awaits_jobs:
            raise
        cause = type(error).__name__ if is_secret(["error"], brief(error)) else brief(error)  # it may quote a URL
        raise ConfigError(f"The sweeper cannot start ({cause.rstrip('.')}). {_ADVICE}") from error


def conclude(write_report: Callable[[Path, list[list[str]]], Path]) -> None:
    """Show the table of the sweep, if there was one. Raises RunError if any job failed."""
    results, folder = SweepLauncher.results, SweepLauncher.folder
    SweepLauncher.results, SweepLauncher.awaits_jobs = [], False
    if folder and any(result.summary or result.error for result in results):
        print("\n".join(["", *_remarks(results), *aligned(table(results))]), flush=True)
        if any(folder.glob("*/metrics.jsonl")):
            print(f"Their curves are in {escaped(str(write_report(folder, table(results, is_shared=True))))}")
        sweep_folder.write_ranking(folder, table(results))
    if (failed := [result for result in results if result.error]) and not interrupted.is_set():
        kind = ConfigError if all(isinstance(result.error, ConfigError) for result in failed) else RunError
        numbers = ", ".join(str(result.number) for result in failed)
        raise kind(f"{len(failed)} of {len(results)} jobs failed: {numbers}. See above.")


def _is_search(config: DictConfig) -> bool:
    return "direction" in config.hydra.sweeper.keys()  # noqa: SIM118 (`in` would resolve the value)


def _configs(results: Sequence[Result]) -> list[Config]:
    return [result.config for result in results if result.config]


def _settle_objectives(results: Sequence[Result], have_run: bool) -> None:
    """Choose what each kind of job in a grid is ranked by. One that failed has no figure to stand in the way."""
    kinds: dict[str, list[Result]] = {}
    for result in results:
        kinds.setdefault(objective.metric(result.config), []).append(result)
    for alike in kinds.values():
        standing = [result for result in alike if not result.error]
        chosen = comparison.choose(_configs(standing or alike), have_run)
        for result in alike:
            result.objective = chosen


def _remarks(results: Sequence[Result]) -> list[str]:
    """Return why jobs are not ranked, or are ranked by another figure than the usual one."""
    remarks = []
    for one in dict.fromkeys(result.objective for result in results):
        if one.obstacle:
            remarks.append(f"Not ranked. {one.obstacle}")
        elif one.reason:
            remarks.append(f"Ranked by {one.metric}. {one.reason}")
    return [escaped(remark) for remark in (*remarks, _missing_metric(results)) if remark]


def _missing_metric(results: Sequence[Result]) -> str:
    finished = [result for result in results if result.has_finished]
    if not finished or any(result.objective.metric in result.summary["metrics"] for result in finished):
        return ""
    known = ", ".join(finished[0].summary["metrics"])
    return f"Job {finished[0].number} has no {finished[0].objective.metric}. Set sweep.metric to one of {known}."
