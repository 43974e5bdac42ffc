"""The connections to all of a job's nodes, for one attempt: requests go out, and replies and failures come in."""

import contextlib
import dataclasses
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launchers.base import interrupted
from launchers.control.transport import Inbox, NodeCommand, Transport
from launchers.job import Job
from launchers.node import folder, torchrun
from launchers.protocol import wire
from trainers.config.errors import ConfigError, Crash, RunError
from trainers.run.handoff import Failure

ROOT_CAUSE_SECONDS = 2  # How long to wait, after one failure, for the one that has caused it.
MIN_REPLY_SECONDS = 120
PING_SECONDS = 1
EXIT_SECONDS = torchrun.ABORT_SECONDS + 20  # For the agents to end in, once their input is closed.


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has."""


class NodeConnections:
    """Talks to the agents of a job's nodes, which are known by their indices."""

    def __init__(self, job: Job, commands: Sequence[NodeCommand], is_remote: bool) -> None:
        self.size = sum(len(command.nodes) for command in commands)
        self.names: dict[int, str] = {}  # Of the nodes that have said hello.
        self.endings: dict[int, wire.Message] = {}  # Each node's `ended` message.
        self.has_workers = False

        self._job = job
        self._commands = commands
        self._is_remote = is_remote
        self._inbox: Inbox = queue.SimpleQueue()
        self._transports: list[Transport] = []
        self._transport_of: dict[int, Transport] = {}
        self._failures: list[Failure] = []
        self._last_ping = 0.0

    @contextlib.contextmanager
    def connected(self, relay: Callable[[str], None] | None) -> Iterator[None]:
        """Start the agents, and end them however the block ends. Of several failures, the root cause is raised."""
        try:
            for command in self._commands:
                transport = Transport(command, self._job.environment(), self._inbox, relay)
                self._transports.append(transport)
                self._transport_of |= dict.fromkeys(command.nodes, transport)
            yield
        except RunError as error:
            if isinstance(error, ConfigError):
                self.send("discard")
            else:
                if self.has_workers:
                    self._collect_more_failures()
                self.send("abort")
            self._disconnect()
            failures = self._failures or [Failure.of(error)]
            root_cause = min(failures, key=lambda failure: (failure.is_secondary, failure.time))
            raise root_cause.error() from None
        except KeyboardInterrupt as interrupt:
            if not isinstance(interrupt, Stopped):
                self.send("abort")
            self._disconnect()
            raise
        self._disconnect()

    def send(self, kind: str, **content: Any) -> None:
        """Send a message to all agents."""
        for transport in self._transports:
            if self._has_agents(transport):  # Until then, a shell is reading.
                transport.send({"kind": kind, **content})

    def gather(
        self,
        kind: str,
        replies: dict[int, wire.Message] | None = None,
        *,
        has_timeout: bool = True,
        is_interruptible: bool = True,
    ) -> list[wire.Message]:
        """Return each node's next message of that kind, in the nodes' order. Raise if one fails or is lost first.

        They are collected in `replies`, with which a later call can go on after an interrupt.
        """
        if replies is None:
            replies = {}
        deadline = math.inf
        if has_timeout:
            deadline = time.monotonic() + max(self._job.config.hw.timeout_minutes * 60, MIN_REPLY_SECONDS)

        while len(replies) < self.size:
            if is_interruptible and interrupted.is_set():
                raise KeyboardInterrupt
            if self._is_remote and kind != "hello":
                self._ping()
            if time.monotonic() > deadline:
                silent = min(set(range(self.size)) - replies.keys())
                raise RunError(f"{self._name(silent)} does not answer. Check its set-up scripts and file systems.")
            try:
                index, received, message = self._receive(timeout=0.2)
            except queue.Empty:
                continue
            if received == kind:
                replies[index] = message
            elif received == "closed":
                raise self._record_loss(index)
            elif received == "failure":
                raise self._failures[-1].error()
        return [replies[index] for index in range(self.size)]

    def with_name(self, index: int, text: str) -> str:
        """Return the text after the name of the node that it is about, unless that is this machine."""
        return f"{self._name(index)}: {text}" if self._is_remote else text

    def _ping(self) -> None:
        if time.monotonic() - self._last_ping > PING_SECONDS:
            self._last_ping = time.monotonic()
            for transport in self._transports:
                transport.ping()

    def _receive(self, timeout: float | None) -> tuple[int, str, wire.Message]:
        """Return the next message's node, kind and content, and record what it says. Raise queue.Empty on a timeout."""
        index, message = self._inbox.get(timeout=timeout)
        kind = message.pop("kind")
        if kind == "hello":
            self.names[index] = self._transport_of[index].command.host or message["hostname"]
        elif kind == "failure":
            self._record_failure(index, Failure(**message))
        elif kind == "ended":
            self.endings[index] = message
            if index == 0:
                self._job.objects.reply = message["objects_reply"]
        elif kind == "log":
            self._append_to_log(index, message["name"], message["text"])
        return index, kind, message

    def _record_failure(self, index: int, failure: Failure) -> None:
        message = self.with_name(index, failure.message)
        happened_at = time.time() + failure.time  # The agent has sent a time relative to its own clock.
        self._failures.append(dataclasses.replace(failure, message=message, time=happened_at))

    def _append_to_log(self, index: int, name: str, text: str) -> None:
        node_logs = folder.make_logs(self._job.folder) / self.names[index].replace("/", "_")
        node_logs.mkdir(exist_ok=True)
        with (node_logs / name.replace("/", "_")).open("a", errors="surrogateescape") as file:
            file.write(text)

    def _record_loss(self, index: int) -> RunError:
        """Return the error for a transport that has closed. If its agent had started, that is a failure of the run."""
        transport = self._transport_of[index]
        script_error = transport.script_error()
        if script_error is not None:
            return ConfigError(script_error)
        host = transport.command.host
        reason = transport.exit_reason()
        if index in self.names:
            error = Crash(f"{host or 'A node'} was lost: {reason}")
            # It has caused whatever the other nodes report, so it counts as the earliest.
            self._failures.append(dataclasses.replace(Failure.of(error), time=0.0))
            return error
        if not host:
            host = "the nodes" if self._is_remote else "this machine"
        return ConfigError(f"Cannot start on {host}: {reason.rstrip('.')}. {_advice(reason)}")

    def _collect_more_failures(self) -> None:
        """Hear what else has gone wrong, before an abort adds to it."""
        deadline = time.monotonic() + ROOT_CAUSE_SECONDS
        while self.size > 1 or not self._inbox.empty():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            with contextlib.suppress(queue.Empty):
                index, kind, _ = self._receive(timeout=remaining)
                if kind == "closed":
                    self._record_loss(index)

    def _disconnect(self) -> None:
        for transport in self._transports:
            transport.close(has_agents=self._has_agents(transport))
        deadline = time.monotonic() + EXIT_SECONDS
        while not all(transport.is_closed for transport in self._transports) and time.monotonic() < deadline:
            time.sleep(0.02)
        for transport in self._transports:
            transport.kill()
        while not self._inbox.empty():
            self._receive(timeout=None)

    def _has_agents(self, transport: Transport) -> bool:
        return all(index in self.names for index in transport.command.nodes)

    def _name(self, index: int) -> str:
        return self.names.get(index) or self._transport_of[index].command.host or f"Node {index}"


def _advice(reason: str) -> str:
    if "Host key verification failed" in reason:
        return "Log in there once with ssh, to check and accept its key."
    if "Permission denied" in reason:
        return "ssh must log in without a prompt: use an agent, or set launcher.identity."
    if "No module named" in reason:
        return "Install hydra-trainers for that interpreter, or set launcher.python."
    return "Check the launcher's keys."
