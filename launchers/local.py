"""launcher=local: torchrun on this machine."""

import sys
from collections.abc import Sequence

from launchers import preview, shell
from launchers.base import Launcher, Summary, Turn
from launchers.control.supervisor import Crew
from launchers.control.transport import Route
from launchers.sweep.slots import Places


class Local(Launcher):
    nodes = 1

    def preview(self) -> dict[str, str]:
        return {"Set-up": shell.node_script(self.job, "0"), **preview.on_each_node(self.job, 1)}

    def run(self) -> Summary:
        # A notebook has replaced sys.stdout, which the workers cannot write to themselves.
        is_relayed = bool(self.prefix) or sys.stdout is not sys.__stdout__
        return Crew(self.job, [Route.here(self.job)], self.say, is_relayed=is_relayed).run()

    @classmethod
    def turns(cls, launchers: Sequence[Launcher]) -> Turn:
        return Places([launcher.job for launcher in launchers]).take
