"""The Hydra launcher behind -m: checks every job, runs them, and shows how they compare."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher as HydraLauncher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from launchers import preview
from launchers.base import interrupted
from launchers.dispatch import open_launcher
from launchers.job import Job, in_sweep, make_job
from launchers.ranking import Result, aligned, table
from launchers.sweep_jobs import run_all
from trainers.config import objective
from trainers.config.arguments import key_of
from trainers.config.compose import typed_overrides
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.hidden import is_secret
from trainers.config.relevance import refuse_idle
from trainers.config.words import plain, storable

_ADVICE = "Check the swept values and the hydra.sweeper keys."


class SweepLauncher(HydraLauncher):
    # A sweeper may launch many batches, and tells nobody of the last. The command calls `conclude`.
    results: ClassVar[list[Result]] = []
    folder: ClassVar[Path | None] = None
    awaits_jobs: ClassVar[bool] = False  # while the sweeper works out its first

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._loader, self._config = hydra_context.config_loader, config
        self._folder = SweepLauncher.folder = Path(config.hydra.sweep.dir)
        SweepLauncher.awaits_jobs = True

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        SweepLauncher.awaits_jobs = False
        _remove_record(self._folder)
        if not job_overrides:
            raise ConfigError(f"The sweep has no jobs. {_ADVICE}")
        results, launchers = [], {}
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            results.append(Result(number, self._swept(overrides), *self._objective(self._config)))
            try:
                launchers[number] = open_launcher(job := self._job(number, overrides))
                results[-1].metric, results[-1].goal = self._objective(job.config)
            except ConfigError as error:
                if not (initial_job_idx and self._is_search):
                    raise
                results[-1].fail(error)  # a search has drawn a value that is not valid
        if not initial_job_idx:
            refuse_idle([launcher.job.idle_keys for launcher in launchers.values()])
        self.results.extend(results)
        planned = [(launchers[result.number], result) for result in results if result.number in launchers]
        if self._config.dry_run:
            for launcher, result in planned:
                launcher.say(f"\n# === Job {result.number}: {result.settings}")
                preview.show(launcher)
            self.results.clear()
            raise SystemExit(0)
        self._note_settings(results)
        try:
            run_all(planned)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                "" if self._is_search else f"To go on, run the same command with output_dir={self._folder}"
            ) from None
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=result.objective)
            for overrides, result in zip(job_overrides, results, strict=True)
        ]

    @property
    def _is_search(self) -> bool:
        return "direction" in self._config.hydra.sweeper

    def _note_settings(self, results: Sequence[Result]) -> None:
        """A job resumes by its number, and must not be credited with what other settings have trained."""
        path = self._folder / "jobs.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        for result in results:
            was = known.get(str(result.number), result.settings)
            if was != result.settings and (self._folder / str(result.number)).exists():
                self.results.clear()
                fix = "A search draws new values, so" if self._is_search else "Keep the sweep's order, or"
                raise ConfigError(
                    f"Job {result.number} in {self._folder} was `{was}`, and would now be `{result.settings}`. "
                    f"{fix} choose another output_dir."
                )
            known[str(result.number)] = result.settings
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(known, indent=2))
        except OSError as error:
            raise ConfigError(f"Cannot write to {self._folder}: {error.strerror}. Choose another output_dir.") from None

    def _job(self, number: int, overrides: Sequence[str]) -> Job:
        composed = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(composed):
            del composed["hydra"]
        job = in_sweep(make_job(composed, overrides, self._folder / str(number)), number)
        if self._is_search and job.config.launcher.detach:
            raise ConfigError("A search needs each job's result to choose the next. Leave out launcher.detach.")
        return job

    def _objective(self, config: object) -> tuple[str, str]:
        metric, goal = objective.metric(config), objective.goal(config)
        if self._is_search and goal not in str(self._config.hydra.sweeper.direction):
            raise ConfigError(
                f"The sweeper would not {goal} {metric}. Set hydra.sweeper.direction={goal}, or change sweep.goal."
            )
        return metric, goal

    def _swept(self, overrides: Sequence[str]) -> str:
        typed = OverridesParser.create().parse_overrides(typed_overrides(self._config.hydra))
        last = {override.key_or_group: override for override in typed}
        fixed = {key for key, override in last.items() if not override.is_sweep_override()}
        words = [plain(storable(item)) for item in filter_overrides(overrides)]
        own = {key_of(word): word.partition("=")[2] for word in words}
        return " ".join(f"{key}={value}" for key, value in own.items() if key not in fixed)


class SpareTheStudy(Callback):
    """A dry run would leave trials that never end in a stored study."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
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
    results, SweepLauncher.results = SweepLauncher.results, []
    if SweepLauncher.folder:
        _remove_record(SweepLauncher.folder)
    if any(result.summary or result.error for result in results):
        print("\n" + "\n".join(aligned(table(results))), flush=True)
        if SweepLauncher.folder and any(SweepLauncher.folder.glob("*/metrics.jsonl")):
            print(f"Their curves are in {write_report(SweepLauncher.folder, table(results))}")
    if lost := [r for r in results if r.summary.get("status") == "finished" and r.metric not in r.summary["metrics"]]:
        known = ", ".join(lost[0].summary["metrics"])
        print(f"warning: Job {lost[0].number} has no {lost[0].metric}. Set sweep.metric to one of {known}.")
    if (failed := [result for result in results if result.error]) and not interrupted.is_set():
        kind = ConfigError if all(isinstance(result.error, ConfigError) for result in failed) else RunError
        numbers = ", ".join(str(result.number) for result in failed)
        raise kind(f"{len(failed)} of {len(results)} jobs failed: {numbers}. See above.")


def _remove_record(folder: Path) -> None:
    """Hydra writes one, secrets and all. Each job's own config.yaml says the same without them."""
    with contextlib.suppress(OSError):
        (folder / "multirun.yaml").unlink(missing_ok=True)
        folder.rmdir()  # if it is empty, so that a mistake leaves nothing behind
