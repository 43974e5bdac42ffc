"""Chooses a job's launcher."""

import copy
import shutil
from pathlib import Path

from launchers.base import Launcher, Summary
from launchers.job import Job
from launchers.local import Local
from launchers.node import folder, hardware
from trainers.config.schema import HardwareConfig
from trainers.config.targets import load_target
from trainers.planning.layout import check_mesh
from trainers.planning.shape import find_shape
from trainers.run import identity, run_folder, stage_record

# These run where they are typed, whichever launcher will run the training.
LOCAL_COMMANDS = ("prepare", "tokenize", "preview", "export")


def open_launcher(job: Job) -> Launcher:
    """Return the job's launcher, after the checks that should not wait for its nodes."""
    if job.config.command == "export":
        run_folder.require_empty("to", Path(str(job.config.export.to)).expanduser())
    if job.config.command in LOCAL_COMMANDS:
        return LocalCpu(job)
    launcher_class = load_target("launcher._target_", job.config.launcher._target_)
    launcher = launcher_class(job)
    folder.check(job)
    if job.config.command == "train":
        check_mesh(job.config.engine, launcher.devices, find_shape(job.config.model, may_ask_hub=False))
        if launcher.has_queue or job.config.dry_run:
            identity.check_early(job.config)
            stage_record.check_early(job.config)
    return launcher


class LocalCpu(Local):
    """Runs one worker on this machine's CPU, since a login node may lack the devices and their set-up scripts."""

    def __init__(self, job: Job) -> None:
        job = copy.deepcopy(job)
        hw = job.config.hw
        optional_scripts = [[*choices, None] for choices in hw.script_choices]
        env = hw.env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        job.config.hw = HardwareConfig("auto", "auto", devices=1, setup_scripts=optional_scripts, env=env)
        job.config.launcher.port = 0
        hardware.apply_profile(job.config, "cpu")
        super().__init__(job)

    def run(self) -> Summary:
        is_new = not self.job.folder.exists()
        super().run()
        if is_new:
            shutil.rmtree(self.job.folder)  # It has only logs, and those matter only after a failure.
        return {}
