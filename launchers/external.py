"""launcher=external: this process is one of those that a platform's torchrun has started."""

import os

from launchers import preview, shell
from launchers.base import Launcher, Summary
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from trainers.config.errors import ConfigError

NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class External(Launcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.config.dry_run:
            return
        if job.number is not None:
            raise ConfigError("launcher=external joins one run, and cannot sweep. Have the platform start each job.")
        if missing := [name for name in NEEDED if not os.environ.get(name)]:
            raise ConfigError(
                f"launcher=external joins workers that are already started, and {missing[0]} is not set. "
                "Run it as `torchrun ... -m trainers launcher=external`, or use launcher=local."
            )
        hw, here = job.config.hw, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if "hw.devices" in job.given and hw.devices != here:
            raise ConfigError(f"hw.devices={hw.devices}, but this node was started with {here}. Leave it out.")
        hw.devices = here

    def preview(self) -> dict[str, str]:
        return {
            "Set-up, in each process": shell.node_script(self.job, "0"),
            "Environment of the worker": preview.variables(self.job, nodes=2),
        }

    def run(self) -> Summary:
        return Supervisor(self.job, [NodeCommand.local(self.job)], self.say, is_relayed=False, is_joining=True).run()


def refuse_under_torchrun(job: Job) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and job.config.launcher.name != "external":
        raise ConfigError("Under torchrun, each process would start a run of its own. Add launcher=external.")
