"""Which launcher a job gets."""

import copy
import shutil

from launchers.base import Launcher, Summary
from launchers.job import Job
from launchers.local import Local
from launchers.node import folder, hardware
from trainers.config.schema import HardwareConfig
from trainers.config.targets import load_target
from trainers.planning.layout import check_mesh
from trainers.planning.shape import find_shape
from trainers.run import identity

READING = ("prepare", "tokenize", "preview")  # commands that run where they are typed, whatever will run the training


def open_launcher(job: Job) -> Launcher:
    if job.config.command in READING:
        return LocalCpu(job)
    launcher = load_target("launcher._target_", job.config.launcher._target_)(job)
    folder.check(job)
    if job.config.command == "train":  # before any wait in a queue
        check_mesh(job.config.engine, launcher.devices, find_shape(job.config.model, may_ask_hub=False))
        if launcher.has_queue or job.config.dry_run:
            identity.check_early(job.config)
    return launcher


class LocalCpu(Local):
    """For commands that only read: one worker on the CPU, since a login node may lack devices and their scripts."""

    def __init__(self, job: Job) -> None:
        job = copy.deepcopy(job)
        hw = job.config.hw
        scripts = [[*(entry if isinstance(entry, list) else [entry]), None] for entry in hw.setup_scripts]
        env = hw.env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        job.config.hw = HardwareConfig("auto", "auto", devices=1, setup_scripts=scripts, env=env)
        job.config.launcher.port = 0
        hardware.apply_profile(job.config, "cpu")
        super().__init__(job)

    def run(self) -> Summary:
        is_new = not self.job.folder.exists()
        super().run()
        if is_new:
            shutil.rmtree(self.job.folder)  # it has only logs, and those matter only after a failure
        return {}
