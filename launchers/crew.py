"""Leads a job's nodes from their first word to their last, whichever way they are reached."""

import contextlib
import dataclasses
import queue
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launchers import folder, shell, survey, torchrun, wire
from launchers.base import Summary, interrupted
from launchers.job import Job
from launchers.link import Inbox, Link, Route
from trainers.config import inputs
from trainers.config.errors import ConfigError, Crash, RunError
from trainers.config.handoff import Failure

ECHO_SECONDS = 2  # to wait for the failure that another is only the echo of
RESTART_SECONDS = 3


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has."""


class Crew:
    def __init__(
        self,
        job: Job,
        routes: Sequence[Route],
        say: Callable[[str], None],
        *,
        is_remote: bool = False,
        is_relayed: bool = True,
        is_joining: bool = False,
    ) -> None:
        """A node that `is_joining` starts one worker, of a group that a platform has formed, in place of torchrun."""
        self._job, self._routes, self._say = job, routes, say
        self._is_remote, self._is_relayed, self._is_joining = is_remote, is_relayed, is_joining
        self._size = sum(len(route.nodes) for route in routes)
        self._reset()

    def _reset(self) -> None:
        self._token = secrets.token_hex(8)
        self._inbox: Inbox = queue.SimpleQueue()
        self._links: dict[int, Link] = {}  # by node
        self._names: dict[int, str] = {}  # of the nodes that have spoken
        self._failures: list[Failure] = []
        self._has_started, self._last_ping = False, 0.0

    def run(self) -> Summary:
        most, restarts = 0 if self._is_joining else self._job.config.launcher.max_restarts, 0
        while True:
            try:
                return self._attempt()
            except RunError as error:
                # A node that was there before and cannot be reached now may be on its way back.
                is_passing = isinstance(error, Crash) or (restarts and len(self._names) < self._size)
                if restarts == most or not is_passing:
                    raise
                restarts += 1
                self._say(f"warning: {error}\nRestart {restarts} of {most}, from the last checkpoint.")
            if interrupted.wait(RESTART_SECONDS * restarts):
                raise KeyboardInterrupt
            self._reset()

    def _attempt(self) -> Summary:
        with self._connected():
            surveys = self._survey(is_for_run=True)
            first = surveys[0]
            self._send("knock", addresses=first.addresses, port=first.port)
            answers = self._hear("knocked")
            address = self._address(first, answers)
            mirrored = self._introduce(surveys, [answer["is_shared"] for answer in answers])
            starts = [sum(one.devices for one in surveys[:index]) for index in range(self._size + 1)]
            ranks = [list(range(starts[index], starts[index + 1])) for index in range(self._size)]
            place = {"address": address, "port": first.port, "first_device": first.first_device}
            self._has_started = True
            self._send("start", **place, ranks=ranks, mirrored=mirrored)
            return self._outcome()

    def _outcome(self) -> Summary:
        answers: dict[int, wire.Message] = {}
        try:
            self._hear("done", answers, is_patient=True)
        except KeyboardInterrupt:
            self._say("Saving and stopping." + " Ctrl-C again stops at once." * sys.stdout.isatty())
            self._send("stop")
            self._hear("done", answers, is_patient=True, is_stopping=True)
        if not any(answer["is_interrupted"] for answer in answers.values()):
            return answers[0]["summary"]
        saved = "".join(f"It is saved at step {step}. " for step in answers[0]["saved"])
        stopped = Stopped(f"{saved}To go on, rerun with output_dir={shell.quote(str(self._job.folder))}")
        raise stopped if self._job.config.command == "train" else KeyboardInterrupt

    def look(self) -> list[survey.Survey]:
        """What the nodes have. It starts no worker, and leaves the run's folder alone."""
        with self._connected():
            return self._survey(is_for_run=False)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            for route in self._routes:
                link = Link(route, self._job.environment(), self._inbox, self._say if self._is_relayed else None)
                self._links |= dict.fromkeys(route.nodes, link)
            yield
        except RunError as error:
            if self._has_started and not isinstance(error, ConfigError):
                self._linger(ECHO_SECONDS)
            self._send("discard" if isinstance(error, ConfigError) else "abort")
            self._disconnect()
            raise min(self._failures, key=lambda f: (f.is_echo, f.time), default=Failure.of(error)).error() from None
        except KeyboardInterrupt as interrupt:
            if not isinstance(interrupt, Stopped):
                self._send("abort")
            self._disconnect()
            raise
        self._disconnect()

    def _survey(self, is_for_run: bool) -> list[survey.Survey]:
        for index, hello in enumerate(self._hear("hello")):
            if self._is_remote:
                survey.check_code(self._names[index], hello["code"])
        modes = {"is_remote": self._is_remote, "is_joining": self._is_joining, "is_for_run": is_for_run}
        self._send("survey", job=self._job.to_json(), nodes=self._size, token=self._token, **modes)
        surveys = [survey.Survey(**answer) for answer in self._hear("survey")]
        if self._is_remote and self._job.config.command != "doctor":  # which is there to show how they differ
            survey.check_alike([self._names[i] for i in range(self._size)], surveys, inputs.digests(self._job.config))
        return surveys

    def _address(self, first: survey.Survey, answers: Sequence[wire.Message]) -> str:
        usable = first.addresses
        for index, answer in enumerate(answers):
            if not (usable := [address for address in usable if address in answer["reached"]]):
                raise ConfigError(
                    f"{self._names[index]} cannot reach {self._names[0]} on port {first.port}, at any of "
                    f"{', '.join(first.addresses)}. Set launcher.port to one that is open, or set hw.interface."
                )
        return usable[0]

    def _introduce(self, surveys: Sequence[survey.Survey], is_shared: Sequence[bool]) -> list[int]:
        """Say what the nodes have. Returns those whose logs must be copied here."""
        for index, one in enumerate(surveys):
            if self._is_remote:
                disk = (
                    "has the run's folder" if index == 0 else "shares it" if is_shared[index] else "does not share it"
                )
                self._say(f"{self._names[index]}: {one.devices} x {one.vendor}, {disk}")
            for warning in one.warnings:
                self._say(f"warning: {self._about(index, warning)}")
        if not self._is_remote:
            return []
        if folder.is_shared(self._job.folder, self._token):
            return [index for index in range(self._size) if not is_shared[index]]
        self._say(f"This machine does not share it: the results will be on {self._names[0]}, and the logs here too.")
        return list(range(self._size))

    def _send(self, kind: str, **content: Any) -> None:
        for link in dict.fromkeys(self._links.values()):
            if set(link.route.nodes) <= self._names.keys():  # before that, a shell is reading
                link.send({"kind": kind, **content})

    def _hear(
        self,
        kind: str,
        answers: dict[int, wire.Message] | None = None,
        is_patient: bool = False,
        is_stopping: bool = False,
    ) -> list[wire.Message]:
        """Each node's next answer, which must be of that kind."""
        answers = {} if answers is None else answers
        minutes, start = self._job.config.hw.timeout_minutes, time.monotonic()
        while len(answers) < self._size:
            if interrupted.is_set() and not is_stopping:
                raise KeyboardInterrupt
            if kind != "hello" and self._is_remote and time.monotonic() - self._last_ping > 1:
                self._last_ping = time.monotonic()
                for link in dict.fromkeys(self._links.values()):
                    link.ping()
            if not is_patient and time.monotonic() - start > max(minutes * 60, 120):
                silent = min(set(range(self._size)) - answers.keys())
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
        return [answers[index] for index in range(self._size)]

    def _note(self, index: int, kind: str, message: wire.Message) -> None:
        if kind == "hello":
            self._names[index] = self._links[index].route.host or message["hostname"]
        elif kind == "failure":
            failure = Failure(**message)
            text, when = self._about(index, failure.message), time.time() + failure.time
            self._failures.append(dataclasses.replace(failure, message=text, time=when))
        elif kind == "log":
            copies = folder.make_logs(self._job.folder) / self._names[index].replace("/", "_")
            copies.mkdir(exist_ok=True)
            with (copies / message["name"].replace("/", "_")).open("a", errors="surrogateescape") as file:
                file.write(message["text"])

    def _loss_of(self, index: int) -> RunError:
        link = self._links[index]
        if link.has_own_error():
            return ConfigError(link.last_words())
        if index in self._names:
            error = Crash(f"{self._name(index) if link.route.host else 'A node'} was lost: {link.last_words()}")
            self._failures.append(dataclasses.replace(Failure.of(error), time=0.0))  # the cause of what others saw
            return error
        where = link.route.host or ("the nodes" if self._is_remote else "this machine")
        return ConfigError(f"Cannot start on {where}: {link.last_words().rstrip('.')}. {_advice(link.last_words())}")

    def _linger(self, seconds: float) -> None:
        """Hear what else has gone wrong, before an abort adds to it."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and (self._size > 1 or not self._inbox.empty()):
            with contextlib.suppress(queue.Empty):
                index, message = self._inbox.get(timeout=left)
                if (said := message.pop("kind")) == "closed":
                    self._loss_of(index)
                self._note(index, said, message)

    def _disconnect(self) -> None:
        links = dict.fromkeys(self._links.values())
        for link in links:
            link.hang_up(is_heard=set(link.route.nodes) <= self._names.keys())
        deadline = time.monotonic() + torchrun.ABORT_SECONDS + 20
        while not all(link.is_closed for link in links) and time.monotonic() < deadline:
            time.sleep(0.02)
        for link in links:
            link.kill()
        while not self._inbox.empty():
            index, message = self._inbox.get()
            self._note(index, message.pop("kind"), message)

    def _name(self, index: int) -> str:
        return self._names.get(index) or self._links[index].route.host or f"Node {index}"

    def _about(self, index: int, text: str) -> str:
        return f"{self._name(index)}: {text}" if self._is_remote else text


def _advice(cause: str) -> str:
    if "Host key verification failed" in cause:
        return "Log in there once with ssh, to check and accept its key."
    if "Permission denied" in cause:
        return "ssh must log in without a prompt: use an agent, or set launcher.identity."
    if "No module named" in cause:
        return "Install hydra-trainers for that interpreter, or set launcher.python."
    return "Check the launcher's keys."
