"""launcher=local: workers on this machine."""

import os
import sys
from collections.abc import Sequence

from launchers import preview, shell
from launchers.base import Acquire, Launcher, Summary
from launchers.control.supervisor import Supervisor
from launchers.control.transport import NodeCommand
from launchers.sweep.slots import SlotPool
from trainers.run.paths import check_paths


class Local(Launcher):
    """Runs a job on this machine. The jobs of a sweep share its devices."""

    nodes = 1

    def preview(self) -> dict[str, str]:
        return {"Set-up": shell.node_script(self.job, "0"), **preview.on_each_node(self.job, 1)}

    def run(self) -> Summary:
        if not self._has_setup_script():  # One may put files in place. The agent looks once they have run.
            check_paths(self.job.config)
        # A notebook has replaced sys.stdout, which the workers cannot write to themselves.
        is_relayed = bool(self.prefix) or sys.stdout is not sys.__stdout__
        return Supervisor(self.job, [NodeCommand.local(self.job)], self.say, is_relayed=is_relayed).run()

    @classmethod
    def sweep_scheduler(cls, launchers: Sequence[Launcher]) -> Acquire:
        return SlotPool([launcher.job for launcher in launchers]).acquire

    def _has_setup_script(self) -> bool:
        paths = [path for choices in self.job.config.hw.script_choices for path in choices if path]
        return any(map(os.path.isfile, paths))  # Path would raise for a folder that cannot be entered.
