"""The Hydra launcher behind -m: checks every job, then runs them in turn."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from launchers.job import Job, make_job, start
from trainers.config.errors import ConfigError, RunError
from trainers.config.relevance import refuse_idle


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._loader = hydra_context.config_loader
        self._config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        # Hydra has just written this, secrets and all. Each job's own config.yaml says the same without them.
        folder = Path(self._config.hydra.sweep.dir)
        (folder / "multirun.yaml").unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()  # if it is empty, so that a mistake leaves nothing behind
        numbered = dict(enumerate(job_overrides, initial_job_idx))
        jobs = {number: self._job(number, overrides) for number, overrides in numbered.items()}
        refuse_idle([job.idle_keys for job in jobs.values()])
        failed: dict[int, RunError] = {}
        for number, overrides in numbered.items():
            print(f"Job {number}: {' '.join(self._swept(overrides))}", flush=True)
            try:
                start(jobs[number])
            except RunError as error:
                print(f"Job {number} failed: {error}", file=sys.stderr)
                failed[number] = error
        if failed:
            kind = ConfigError if all(isinstance(error, ConfigError) for error in failed.values()) else RunError
            raise kind(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(map(str, failed))}. See above.")
        return [JobReturn(overrides=overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]

    def _job(self, number: int, overrides: Sequence[str]) -> Job:
        composed = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(composed):
            del composed["hydra"]
        return make_job(composed, overrides, Path(self._config.hydra.sweep.dir) / str(number))

    def _swept(self, overrides: Sequence[str]) -> list[str]:
        """What sets a job apart. The environment is left out, since it may hold secrets."""
        common = self._config.hydra.overrides.task
        return [item for item in filter_overrides(overrides) if item not in common and "hw.env" not in item]
