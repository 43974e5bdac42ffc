"""launcher=external: this process is one of those that a platform's torchrun has started."""

import os

from launchers import preview, shell
from launchers.base import Launcher, Summary
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from trainers.config.errors import ConfigError

REQUIRED_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class External(Launcher):
    """Runs one worker, in a group that the platform has formed."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.config.dry_run:
            return
        if job.number is not None:
            raise ConfigError("launcher=external joins one run, and cannot sweep. Have the platform start each job.")
        missing = [name for name in REQUIRED_VARIABLES if not os.environ.get(name)]
        if missing:
            raise ConfigError(
                f"launcher=external joins workers that are already started, and {missing[0]} is not set. "
                "Run it as `torchrun ... -m trainers launcher=external`, or use launcher=local."
            )
        hw = job.config.hw
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if "hw.devices" in job.given and hw.devices != local_world_size:
            raise ConfigError(
                f"hw.devices={hw.devices}, but this node was started with {local_world_size}. Leave it out."
            )
        hw.devices = local_world_size

    def preview(self) -> dict[str, str]:
        return {
            "Set-up, in each process": shell.node_script(self.job, "0"),
            "Environment of the worker": preview.variables(self.job, nodes=2),
        }

    def run(self) -> Summary:
        return Supervisor(self.job, [NodeCommand.local(self.job)], self.say, is_relayed=False, is_external=True).run()


def refuse_under_torchrun(job: Job) -> None:
    """Raise ConfigError if torchrun has started this process, and the job names another launcher."""
    if "TORCHELASTIC_RUN_ID" in os.environ and job.config.launcher.name != "external":
        raise ConfigError("Under torchrun, each process would start a run of its own. Add launcher=external.")
