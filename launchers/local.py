"""launcher=local: torchrun on this machine."""

import contextlib
import copy
import dataclasses
import os
import shutil
import threading
from collections.abc import Sequence

from launchers import hardware, preview, shell
from launchers.base import Launcher, Summary, Turn
from launchers.crew import Crew
from launchers.job import Job
from launchers.link import Route
from trainers.config.errors import RunError
from trainers.config.schema import HardwareConfig

CPU_JOBS = 4  # side by side by default; each needs its own memory


class Local(Launcher):
    nodes = 1

    def preview(self) -> dict[str, str]:
        return {"Set-up": shell.node_script(self.job, "0"), **preview.on_each_node(self.job, 1)}

    def run(self) -> Summary:
        return Crew(self.job, [route(self.job)], self.say, is_relayed=bool(self.prefix)).run()

    @classmethod
    def turns(cls, launchers: Sequence[Launcher]) -> Turn:
        return Places([launcher.job for launcher in launchers]).take


class Preparing(Local):
    """For commands that only read: one worker on the CPU, since a login node may lack devices and their scripts."""

    def __init__(self, job: Job) -> None:
        job = copy.deepcopy(job)
        hw = job.config.hw
        scripts = [[*(entry if isinstance(entry, list) else [entry]), None] for entry in hw.setup_scripts]
        env = hw.env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        job.config.hw = HardwareConfig("auto", "auto", devices=1, setup_scripts=scripts, env=env)
        job.config.launcher.port = 0
        hardware.adopt(job.config, "cpu")
        super().__init__(job)

    def run(self) -> Summary:
        is_new = not self.job.folder.exists()
        super().run()
        if is_new:
            shutil.rmtree(self.job.folder)  # it has only logs, and those matter only after a failure
        return {}


def route(job: Job) -> Route:
    return Route(shell.BASH, shell.node_script(job, "0"), range(1))


class Places:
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
                (found,) = Crew(job, [route(job)], print).look()
                if found.vendor != "cpu":
                    self._free["accelerator"] = list(range(found.devices))
        self._sizes = {kind: len(places) for kind, places in self._free.items()}

    def take(self, launcher: Launcher, held: contextlib.ExitStack) -> None:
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
        launcher.job = dataclasses.replace(job, places=places)

    def _give_back(self, free: list[int], places: list[int]) -> None:
        with self._changed:
            free[:] = sorted(free + places)
            self._running -= 1
            self._changed.notify_all()
