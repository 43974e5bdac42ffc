"""Runs a job on its nodes, however they are reached: inspects them, and starts, stops and restarts their workers."""

import contextlib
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
from launchers.protocol import wire
from launchers.protocol.node_info import NodeInfo, check_code, check_consistency
from trainers.config import inputs
from trainers.config.errors import ConfigError, Crash, RunError
from trainers.run import run_folder

RESTART_SECONDS = 3  # The pause before the first restart. It grows by as much for each further one.


class Interrupted(KeyboardInterrupt):
    """A training run has been stopped. `saved` says at which step it is saved, and whether the stop could save."""

    def __init__(self, saved: str, run: Path) -> None:
        folder = shell.quote(str(run))
        advice = f"To go on: python -m trainers resume {folder}"
        if not run_folder.stored_config(run):  # It has not begun, or this machine cannot see its folder.
            advice = f"To go on, run the same command with output_dir={folder}"
        super().__init__(f"{saved} {advice}")
        self.saved = saved


class Supervisor:
    """The launcher's side of the exchange that `launchers.protocol` describes.

    If it `is_remote`, the nodes are other machines, which must be compared with each other and named in messages. If
    it `is_relayed`, the workers' output goes through `say`. If it `is_external`, a platform has formed the group, and
    the one node starts a single worker in place of torchrun.
    """

    def __init__(
        self,
        job: Job,
        commands: Sequence[NodeCommand],
        say: Callable[[str], None],
        *,
        is_remote: bool = False,
        is_relayed: bool = True,
        is_external: bool = False,
    ) -> None:
        self._job = job
        self._commands = commands
        self._say = say
        self._is_remote = is_remote
        self._is_relayed = is_relayed
        self._is_external = is_external
        self._is_stopping = False

    def run(self) -> Summary:
        """Run the job to its end, with as many restarts as it is allowed, and return its summary."""
        is_training = self._job.config.command == "train"
        max_restarts = 0 if self._is_external else self._job.config.launcher.max_restarts
        restarts = 0
        while True:
            try:
                with self._connect():
                    infos = self._inspect(will_run=True)
                    self._start_workers(infos)
                    return self._wait_for_workers()
            except KeyboardInterrupt as interrupt:
                if not (is_training and self._nodes.has_workers):
                    raise
                trouble = self._why_killed() if isinstance(interrupt, Stopped) else "the run was stopped at once"
                raise Interrupted(self._describe_checkpoint(trouble), self._job.folder) from None
            except RunError as error:
                if self._is_stopping and is_training:
                    raise type(error)(f"{error}\n{self._describe_checkpoint('the stop has failed')}") from None
                if restarts == max_restarts or self._is_stopping or not self._is_transient(error, restarts):
                    raise
                restarts += 1
                self._say(f"warning: {error}\nRestart {restarts} of {max_restarts}, from the last checkpoint.")
            if interrupted.wait(RESTART_SECONDS * restarts):
                raise KeyboardInterrupt

    def inspect_nodes(self) -> list[NodeInfo]:
        """Return what the nodes have. It starts no worker, and leaves the run's folder alone."""
        with self._connect():
            return self._inspect(will_run=False)

    def _connect(self) -> contextlib.AbstractContextManager[None]:
        self._token = secrets.token_hex(8)  # It tells this attempt's port and folder from any other's.
        self._nodes = NodeConnections(self._job, self._commands, self._is_remote)
        return self._nodes.connected(relay=self._say if self._is_relayed else None)

    def _is_transient(self, error: RunError, restarts: int) -> bool:
        """Return whether a restart may help. A node that was there before and is not now may be on its way back."""
        lacks_a_node = len(self._nodes.names) < self._nodes.size
        return isinstance(error, Crash) or (restarts > 0 and lacks_a_node)

    def _inspect(self, will_run: bool) -> list[NodeInfo]:
        nodes = self._nodes
        hellos = nodes.gather("hello")
        names = [nodes.names[index] for index in range(nodes.size)]
        if self._is_remote:
            for name, hello in zip(names, hellos, strict=True):
                check_code(name, hello["code"])
        nodes.send(
            "inspect",
            job=self._job.to_json(),
            nodes=nodes.size,
            token=self._token,
            is_remote=self._is_remote,
            is_external=self._is_external,
            will_run=will_run,
        )
        infos = [NodeInfo(**reply) for reply in nodes.gather("node_info")]
        if self._is_remote and self._job.config.command != "doctor":  # `doctor` is there to show how they differ.
            check_consistency(names, infos, inputs.digests(self._job.config))
        return infos

    def _start_workers(self, infos: Sequence[NodeInfo]) -> None:
        first = infos[0]
        self._nodes.send("probe", addresses=first.addresses, port=first.port)
        probes = self._nodes.gather("probed")
        address = self._choose_address(first, [probe["reached"] for probe in probes])
        shares_folder = [probe["shares_folder"] for probe in probes]
        self._show_nodes(infos, shares_folder)
        mirrored = self._nodes_to_mirror(shares_folder)
        self._nodes.has_workers = True
        self._nodes.send(
            "start",
            address=address,
            port=first.port,
            first_device=first.first_device,
            ranks=_ranks_by_node(infos),
            mirrored=mirrored,
            objects=self._job.objects.payload,
        )

    def _choose_address(self, first: NodeInfo, reached_by_node: Sequence[list[str]]) -> str:
        """Return the first of the first node's addresses that all nodes have reached."""
        names = self._nodes.names
        usable = first.addresses
        for index, reached in enumerate(reached_by_node):
            usable = [address for address in usable if address in reached]
            if not usable:
                raise ConfigError(
                    f"{names[index]} cannot reach {names[0]} on port {first.port}, at any of "
                    f"{', '.join(first.addresses)}. Set launcher.port to one that is open, or set hw.interface."
                )
        return usable[0]

    def _show_nodes(self, infos: Sequence[NodeInfo], shares_folder: Sequence[bool]) -> None:
        for index, info in enumerate(infos):
            if index == 0:
                storage = "has the run's folder"
            elif shares_folder[index]:
                storage = "shares it"
            else:
                storage = "does not share it"
            if self._is_remote:
                self._say(self._nodes.with_name(index, f"{info.devices} x {info.vendor}, {storage}"))
            for warning in info.warnings:
                self._say(f"warning: {self._nodes.with_name(index, warning)}")

    def _nodes_to_mirror(self, shares_folder: Sequence[bool]) -> list[int]:
        """Return the nodes whose logs must be copied here, since this machine cannot see them."""
        if not self._is_remote:
            return []
        if folder.is_shared(self._job.folder, self._token):
            return [index for index, is_shared in enumerate(shares_folder) if not is_shared]
        first_name = self._nodes.names[0]
        self._say(f"This machine does not share it: the results will be on {first_name}, and the logs here too.")
        return list(range(self._nodes.size))

    def _wait_for_workers(self) -> Summary:
        """Return the run's summary. After an interrupt, wait for the workers to save, and raise Stopped."""
        replies: dict[int, wire.Message] = {}
        try:
            self._nodes.gather("done", replies, has_timeout=False)
        except KeyboardInterrupt:
            self._is_stopping = True
            hint = " Ctrl-C again stops at once." if sys.stdout.isatty() else ""
            self._say(f"Saving and stopping.{hint}")
            self._nodes.send("stop")
            self._nodes.gather("done", replies, has_timeout=False, is_interruptible=False)
        if any(reply["is_interrupted"] for reply in replies.values()):
            raise Stopped
        return replies[0]["summary"]

    def _why_killed(self) -> str | None:
        """Return why the workers of a stop did not end by themselves, or None if they did."""
        if not any(ending["were_killed"] for ending in self._nodes.endings.values()):
            return None
        grace_seconds = self._job.config.launcher.grace_seconds
        if grace_seconds:
            return f"a worker was killed, as after launcher.grace_seconds={grace_seconds:g}"
        return "a worker was killed, as when it hangs or the host's memory runs out"

    def _describe_checkpoint(self, trouble: str | None) -> str:
        """Return what the first node has saved, after a stop that has met with `trouble` or with none."""
        ending = self._nodes.endings.get(0)
        if not ending:
            return "The first node has not said what is saved."
        step = ending["saved_step"]
        newest = "It has no checkpoint." if step is None else f"It is saved at step {step}."
        if trouble and not ending["has_saved"]:
            return f"No new checkpoint could be saved: {trouble}. {newest}"
        return newest


def _ranks_by_node(infos: Sequence[NodeInfo]) -> list[list[int]]:
    ranks = []
    first_rank = 0
    for info in infos:
        ranks.append(list(range(first_rank, first_rank + info.devices)))
        first_rank += info.devices
    return ranks
