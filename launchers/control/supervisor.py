"""Leads a job's nodes through their survey, their knock and their start, whichever way they are reached."""

import contextlib
import itertools
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from launchers import shell
from launchers.base import Summary, interrupted
from launchers.control.connections import NodeConnections, Stopped
from launchers.control.transport import NodeCommand
from launchers.job import Job
from launchers.node import folder
from launchers.protocol import node_info, wire
from trainers.config import inputs
from trainers.config.errors import ConfigError, Crash, RunError

RESTART_SECONDS = 3


class Interrupted(KeyboardInterrupt):
    """A training run has been stopped. `saved` says at which step it is saved, and whether the stop could save."""

    def __init__(self, saved: str, run: Path) -> None:
        super().__init__(f"{saved} To go on, run the same command with output_dir={shell.quote(str(run))}")
        self.saved = saved


class Supervisor:
    def __init__(
        self,
        job: Job,
        routes: Sequence[NodeCommand],
        say: Callable[[str], None],
        *,
        is_remote: bool = False,
        is_relayed: bool = True,
        is_joining: bool = False,
    ) -> None:
        """A node that `is_joining` starts one worker, of a group that a platform has formed, in place of torchrun."""
        self._job, self._routes, self._say = job, routes, say
        self._is_remote, self._is_relayed, self._is_joining = is_remote, is_relayed, is_joining
        self._is_stopping = False

    def run(self) -> Summary:
        most, restarts = 0 if self._is_joining else self._job.config.launcher.max_restarts, 0
        while True:
            try:
                with self._connect():
                    self._start(self._survey(is_for_run=True))
                    return self._outcome()
            except KeyboardInterrupt as interrupt:
                if self._job.config.command != "train" or not self._nodes.has_workers:
                    raise
                cause = self._overdue() if isinstance(interrupt, Stopped) else "the run was stopped at once"
                raise Interrupted(self._what_is_saved(cause), self._job.folder) from None
            except RunError as error:
                if self._is_stopping and self._job.config.command == "train":
                    raise type(error)(f"{error}\n{self._what_is_saved('the stop has failed')}") from None
                # A node that was there before and cannot be reached now may be on its way back.
                is_passing = isinstance(error, Crash) or (restarts and len(self._nodes.names) < self._nodes.size)
                if restarts == most or self._is_stopping or not is_passing:
                    raise
                restarts += 1
                self._say(f"warning: {error}\nRestart {restarts} of {most}, from the last checkpoint.")
            if interrupted.wait(RESTART_SECONDS * restarts):
                raise KeyboardInterrupt

    def inspect_nodes(self) -> list[node_info.NodeInfo]:
        """What the nodes have. It starts no worker, and leaves the run's folder alone."""
        with self._connect():
            return self._survey(is_for_run=False)

    def _connect(self) -> contextlib.AbstractContextManager[None]:
        self._token, self._nodes = secrets.token_hex(8), NodeConnections(self._job, self._routes, self._is_remote)
        return self._nodes.connected(self._say if self._is_relayed else None)

    def _survey(self, is_for_run: bool) -> list[node_info.NodeInfo]:
        nodes = self._nodes
        for index, hello in enumerate(nodes.hear("hello")):
            if self._is_remote:
                node_info.check_code(nodes.names[index], hello["code"])
        modes = {"is_remote": self._is_remote, "is_joining": self._is_joining, "is_for_run": is_for_run}
        nodes.send("survey", job=self._job.to_json(), nodes=nodes.size, token=self._token, **modes)
        surveys = [node_info.NodeInfo(**answer) for answer in nodes.hear("survey")]
        if self._is_remote and self._job.config.command != "doctor":  # which is there to show how they differ
            node_info.check_consistency(
                [nodes.names[i] for i in range(nodes.size)], surveys, inputs.digests(self._job.config)
            )
        return surveys

    def _start(self, surveys: Sequence[node_info.NodeInfo]) -> None:
        nodes, first = self._nodes, surveys[0]
        nodes.send("knock", addresses=first.addresses, port=first.port)
        answers = nodes.hear("knocked")
        place = {"address": self._address(first, answers), "port": first.port, "first_device": first.first_device}
        mirrored = self._introduce(surveys, [answer["is_shared"] for answer in answers])
        edges = itertools.accumulate((one.devices for one in surveys), initial=0)
        nodes.has_workers = True
        ranks = [list(range(*pair)) for pair in itertools.pairwise(edges)]
        nodes.send("start", **place, ranks=ranks, mirrored=mirrored, objects=self._job.objects.payload)

    def _outcome(self) -> Summary:
        answers: dict[int, wire.Message] = {}
        try:
            self._nodes.hear("done", answers, is_patient=True)
        except KeyboardInterrupt:
            self._is_stopping = True
            hint = " Ctrl-C again stops at once." if sys.stdout.isatty() else ""
            self._say(f"Saving and stopping.{hint}")
            self._nodes.send("stop")
            self._nodes.hear("done", answers, is_patient=True, is_stopping=True)
        if not any(answer["is_interrupted"] for answer in answers.values()):
            return answers[0]["summary"]
        raise Stopped

    def _overdue(self) -> str | None:
        """Return why the workers of a stop did not end by themselves, or None if they did."""
        if not any(ending["were_killed"] for ending in self._nodes.endings.values()):
            return None
        if typed := self._job.config.launcher.grace_seconds:
            return f"a worker was killed, as after launcher.grace_seconds={typed:g}"
        return "a worker was killed, as when it hangs or the host's memory runs out"

    def _what_is_saved(self, trouble: str | None) -> str:
        """Return the first node's account of its checkpoints, after a stop that has met with `trouble` or with none."""
        ending = self._nodes.endings.get(0)
        if not ending:
            return "The first node has not said what is saved."
        newest = f"It is saved at step {ending['saved'][0]}." if ending["saved"] else "It has no checkpoint."
        if trouble and not ending["has_saved"]:
            return f"No new checkpoint could be saved: {trouble}. {newest}"
        return newest

    def _address(self, first: node_info.NodeInfo, answers: Sequence[wire.Message]) -> str:
        usable, names = first.addresses, self._nodes.names
        for index, answer in enumerate(answers):
            if not (usable := [address for address in usable if address in answer["reached"]]):
                raise ConfigError(
                    f"{names[index]} cannot reach {names[0]} on port {first.port}, at any of "
                    f"{', '.join(first.addresses)}. Set launcher.port to one that is open, or set hw.interface."
                )
        return usable[0]

    def _introduce(self, surveys: Sequence[node_info.NodeInfo], is_shared: Sequence[bool]) -> list[int]:
        """Say what the nodes have. Returns those whose logs must be copied here."""
        nodes = self._nodes
        for index, one in enumerate(surveys):
            if self._is_remote:
                disk = "shares it" if is_shared[index] else "does not share it"
                has = "has the run's folder" if index == 0 else disk
                self._say(nodes.about(index, f"{one.devices} x {one.vendor}, {has}"))
            for warning in one.warnings:
                self._say(f"warning: {nodes.about(index, warning)}")
        if not self._is_remote:
            return []
        if folder.is_shared(self._job.folder, self._token):
            return [index for index in range(nodes.size) if not is_shared[index]]
        self._say(f"This machine does not share it: the results will be on {nodes.names[0]}, and the logs here too.")
        return list(range(nodes.size))
