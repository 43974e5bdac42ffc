"""The links to a job's nodes, for one attempt: orders out, answers and failures in."""

import contextlib
import dataclasses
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

ECHO_SECONDS = 2  # to wait for the failure that another is only the echo of


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has."""


class NodeConnections:
    def __init__(self, job: Job, routes: Sequence[NodeCommand], is_remote: bool) -> None:
        self._job, self._routes, self._is_remote = job, routes, is_remote
        self.size = sum(len(route.nodes) for route in routes)
        self.names: dict[int, str] = {}  # of the nodes that have spoken
        self.has_workers = False
        self.endings: dict[int, wire.Message] = {}  # what each node has said of how its workers ended
        self._inbox: Inbox = queue.SimpleQueue()
        self._opened: list[Transport] = []
        self._links: dict[int, Transport] = {}  # by node
        self._failures: list[Failure] = []
        self._last_ping = 0.0

    @contextlib.contextmanager
    def connected(self, relay: Callable[[str], None] | None) -> Iterator[None]:
        """However the block ends, the nodes are told. Of their failures, the one that caused the others is raised."""
        try:
            for route in self._routes:
                self._opened.append(Transport(route, self._job.environment(), self._inbox, relay))
                self._links |= dict.fromkeys(route.nodes, self._opened[-1])
            yield
        except RunError as error:
            if self.has_workers and not isinstance(error, ConfigError):
                self._linger(ECHO_SECONDS)
            self.send("discard" if isinstance(error, ConfigError) else "abort")
            self._disconnect()
            raise min(self._failures, key=lambda f: (f.is_echo, f.time), default=Failure.of(error)).error() from None
        except KeyboardInterrupt as interrupt:
            if not isinstance(interrupt, Stopped):
                self.send("abort")
            self._disconnect()
            raise
        self._disconnect()

    def send(self, kind: str, **content: Any) -> None:
        for link in self._opened:
            if self._has_spoken(link):  # before that, a shell is reading
                link.send({"kind": kind, **content})

    def hear(
        self,
        kind: str,
        answers: dict[int, wire.Message] | None = None,
        is_patient: bool = False,
        is_stopping: bool = False,
    ) -> list[wire.Message]:
        """Each node's next answer, which must be of that kind."""
        answers = {} if answers is None else answers
        minutes, start = self._job.config.hw.timeout_minutes, time.monotonic()
        while len(answers) < self.size:
            if interrupted.is_set() and not is_stopping:
                raise KeyboardInterrupt
            if kind != "hello" and self._is_remote and time.monotonic() - self._last_ping > 1:
                self._last_ping = time.monotonic()
                for link in self._opened:
                    link.ping()
            if not is_patient and time.monotonic() - start > max(minutes * 60, 120):
                silent = min(set(range(self.size)) - answers.keys())
                raise RunError(f"{self._name(silent)} does not answer. Check its set-up scripts and file systems.")
            with contextlib.suppress(queue.Empty):
                index, message = self._inbox.get(timeout=0.2)
                said = message.pop("kind")
                self._note(index, said, message)
                if said == kind:
                    answers[index] = message
                elif said == "closed":
                    raise self._loss_of(index)
                elif said == "failure":
                    raise self._failures[-1].error()
        return [answers[index] for index in range(self.size)]

    def _note(self, index: int, kind: str, message: wire.Message) -> None:
        if kind == "hello":
            self.names[index] = self._links[index].route.host or message["hostname"]
        elif kind == "failure":
            failure = Failure(**message)
            text, when = self.about(index, failure.message), time.time() + failure.time
            self._failures.append(dataclasses.replace(failure, message=text, time=when))
        elif kind == "ended":
            self.endings[index] = message
            if index == 0:
                self._job.objects.reply = message["objects_reply"]
        elif kind == "log":
            copies = folder.make_logs(self._job.folder) / self.names[index].replace("/", "_")
            copies.mkdir(exist_ok=True)
            with (copies / message["name"].replace("/", "_")).open("a", errors="surrogateescape") as file:
                file.write(message["text"])

    def _loss_of(self, index: int) -> RunError:
        link = self._links[index]
        if link.has_own_error():
            return ConfigError(link.last_words())
        if index in self.names:
            error = Crash(f"{self._name(index) if link.route.host else 'A node'} was lost: {link.last_words()}")
            self._failures.append(dataclasses.replace(Failure.of(error), time=0.0))  # the cause of what others saw
            return error
        where = link.route.host or ("the nodes" if self._is_remote else "this machine")
        return ConfigError(f"Cannot start on {where}: {link.last_words().rstrip('.')}. {_advice(link.last_words())}")

    def _linger(self, seconds: float) -> None:
        """Hear what else has gone wrong, before an abort adds to it."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (self.size > 1 or not self._inbox.empty()):
            with contextlib.suppress(queue.Empty):
                index, message = self._inbox.get(timeout=left)
                if (said := message.pop("kind")) == "closed":
                    self._loss_of(index)
                self._note(index, said, message)

    def _disconnect(self) -> None:
        for link in self._opened:
            link.hang_up(is_heard=self._has_spoken(link))
        deadline = time.monotonic() + torchrun.ABORT_SECONDS + 20
        while not all(link.is_closed for link in self._opened) and time.monotonic() < deadline:
            time.sleep(0.02)
        for link in self._opened:
            link.kill()
        while not self._inbox.empty():
            index, message = self._inbox.get()
            self._note(index, message.pop("kind"), message)

    def _has_spoken(self, link: Transport) -> bool:
        return set(link.route.nodes) <= self.names.keys()

    def _name(self, index: int) -> str:
        return self.names.get(index) or self._links[index].route.host or f"Node {index}"

    def about(self, index: int, text: str) -> str:
        return f"{self._name(index)}: {text}" if self._is_remote else text


def _advice(cause: str) -> str:
    if "Host key verification failed" in cause:
        return "Log in there once with ssh, to check and accept its key."
    if "Permission denied" in cause:
        return "ssh must log in without a prompt: use an agent, or set launcher.identity."
    if "No module named" in cause:
        return "Install hydra-trainers for that interpreter, or set launcher.python."
    return "Check the launcher's keys."
