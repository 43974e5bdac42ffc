"""A sweep's jobs side by side on this machine."""

import contextlib
import copy
import dataclasses
import os
import threading
from collections.abc import Sequence

from launchers.base import Launcher
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from trainers.config.errors import RunError

CPU_JOBS = 4  # side by side by default; each needs its own memory


class SlotPool:
    """Deals this machine's devices, or its cores, to the jobs of a sweep."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._changed = threading.Condition()
        self._running, self._most = 0, jobs[0].config.sweep.max_jobs
        self._cpu_jobs = min(self._most or CPU_JOBS, len(jobs))
        self._free = {"cpu": list(range(len(os.sched_getaffinity(0))))}
        for profile in {job.config.hw.vendor: job for job in jobs if job.config.hw.vendor != "cpu"}.values():
            job = copy.deepcopy(profile)
            job.config.hw.devices = None
            with contextlib.suppress(RunError):  # the jobs that it concerns will say so themselves
                (found,) = Supervisor(job, [NodeCommand.local(job)], print).inspect_nodes()
                if found.vendor != "cpu":
                    self._free["accelerator"] = list(range(found.devices))
        self._sizes = {kind: len(places) for kind, places in self._free.items()}

    def acquire(self, launcher: Launcher, held: contextlib.ExitStack) -> None:
        job = launcher.job
        kind = "cpu" if job.config.hw.vendor == "cpu" or "accelerator" not in self._free else "accelerator"
        size, free, devices = self._sizes[kind], self._free[kind], job.config.hw.devices
        count = min(size, max(devices or 1, size // self._cpu_jobs) if kind == "cpu" else devices or size)
        with self._changed:
            self._changed.wait_for(lambda: len(free) >= count and self._running != self._most)
            places, free[:] = free[:count], free[count:]
            self._running += 1
        held.callback(self._give_back, free, places)
        if job.config.launcher.port:
            job.config.launcher.port += places[0]
        launcher.job = dataclasses.replace(job, slots=places)

    def _give_back(self, free: list[int], places: list[int]) -> None:
        with self._changed:
            free[:] = sorted(free + places)
            self._running -= 1
            self._changed.notify_all()
