"""Lets the jobs of a sweep run side by side on this machine."""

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

DEFAULT_CPU_JOBS = 4  # So many run at once on CPUs. Each needs its own memory.


class SlotPool:
    """Lends slots to jobs. A slot is the index of one of this machine's accelerators, or of one of its cores."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._max_running = jobs[0].config.sweep.max_jobs
        self._cpu_jobs = min(self._max_running or DEFAULT_CPU_JOBS, len(jobs))
        self._sizes = {"cpu": len(os.sched_getaffinity(0)), "accelerator": _count_accelerators(jobs)}
        self._free = {kind: list(range(size)) for kind, size in self._sizes.items()}
        self._running = 0
        self._changed = threading.Condition()

    def acquire(self, launcher: Launcher, stack: contextlib.ExitStack) -> None:
        """Wait for as many slots as the launcher's job needs, and confine it to them until the stack is closed."""
        job = launcher.job
        kind, count = self._demand(job)
        free = self._free[kind]
        with self._changed:
            self._changed.wait_for(lambda: len(free) >= count and self._running != self._max_running)
            slots = free[:count]
            del free[:count]
            self._running += 1
        stack.callback(self._release, kind, slots)
        if job.config.launcher.port:
            job.config.launcher.port += slots[0]
        launcher.job = dataclasses.replace(job, slots=slots)

    def _demand(self, job: Job) -> tuple[str, int]:
        """Return the kind and the number of the slots that a job gets."""
        hw = job.config.hw
        accelerators = self._sizes["accelerator"]
        if accelerators and hw.vendor != "cpu":
            return "accelerator", min(hw.devices or accelerators, accelerators)
        cores = self._sizes["cpu"]
        wanted = max(hw.devices or 1, cores // self._cpu_jobs)
        return "cpu", min(wanted, cores)

    def _release(self, kind: str, slots: list[int]) -> None:
        with self._changed:
            self._free[kind].extend(slots)
            self._free[kind].sort()
            self._running -= 1
            self._changed.notify_all()


def _count_accelerators(jobs: Sequence[Job]) -> int:
    """Return how many this machine has, as seen through the jobs' profiles."""
    job_of_vendor = {job.config.hw.vendor: job for job in jobs if job.config.hw.vendor != "cpu"}
    count = 0
    for original in job_of_vendor.values():
        job = copy.deepcopy(original)
        job.config.hw.devices = None
        with contextlib.suppress(RunError):  # The jobs that it concerns will say so themselves.
            (info,) = Supervisor(job, [NodeCommand.local(job)], print).inspect_nodes()
            if info.vendor != "cpu":
                count = info.devices
    return count
