"""What runs on each node under every launcher, once the set-up scripts have been sourced.

It takes three orders in turn: `survey`, `knock` and `start`. When its standard input closes, it stops its workers
and ends, so no worker outlives a launcher, however that died.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launchers import environment, folder, hardware, network, survey, torchrun, wire
from launchers.job import Job
from trainers.config import handoff, inputs
from trainers.config.errors import RunError
from trainers.config.handoff import Failure, Mailbox


class Dismissed(Exception):
    """The launcher has no more orders."""


class Node:
    def __init__(self, index: int, stack: contextlib.ExitStack) -> None:
        self._index, self._stack = index, stack
        self._orders: queue.SimpleQueue[wire.Message | None] = queue.SimpleQueue()
        self._made: Path | None = None  # the run's folder, if it was not there before
        self._sent: dict[Path, int] = {}  # how much of each log the launcher has
        signal.signal(signal.SIGTERM, lambda *_: self._orders.put(None))
        threading.Thread(target=self._listen, daemon=True).start()

    def serve(self) -> None:
        self._send("hello", hostname=socket.gethostname(), code=survey.code_digests())
        try:
            self._survey(self._order())
            self._knock(self._order())
            self._run(self._order())
        except RunError as error:
            self._fail(Failure.of(error))
        self._order()  # only the launcher knows how the run as a whole has ended

    def _survey(self, order: wire.Message) -> None:
        job = self._job = Job.from_json(order["job"])
        self._nodes, self._token, self._is_joining = order["nodes"], order["token"], order["is_joining"]
        hw = job.config.hw
        # The probe needs the library paths and masks that the workers will have.
        self._before = dict(os.environ)
        os.environ.update(environment.additions(job, self._before, self._nodes))
        hardware.settle(job.config)
        if job.places:
            environment.confine(hw, job.places)
        self._is_first = int(os.environ["RANK"]) == 0 if self._is_joining else self._index == 0
        self._door = None
        if order["is_for_run"]:
            self._made = None if job.folder.exists() else job.folder
            if self._is_first:
                self._stack.enter_context(folder.claim(job.folder, self._token))
            if self._is_first and not self._is_joining:
                self._door = network.Door(job.config.launcher.port, self._token, self._nodes == 1)
        own = network.addresses(hw.interface) if self._nodes > 1 or hw.interface else []
        found = survey.Survey(
            *(hw.vendor, hw.devices or 1, environment.first_device(hw), survey.versions()),
            inputs.digests(job.config) if order["is_remote"] else {},
            self._fit_process(),
            own if self._nodes > 1 else [network.LOOPBACK],
            self._door.port if self._door else 0,
        )
        self._send("survey", **asdict(found))

    def _fit_process(self) -> list[str]:
        """Returns warnings of what the profile asks for in vain."""
        hw, warnings = self._job.config.hw, []
        self._preload = {library: environment.locate(library) for library in hw.preload}
        for library in (library for library, path in self._preload.items() if not path):
            warnings.append(f"{library} is not installed, so it is not preloaded, and training may be slower.")
        if hw.open_files and (limit := environment.allow_open_files(hw.open_files)) < hw.open_files:
            warnings.append(f"Only {limit} open files are allowed, and the profile asks for {hw.open_files}.")
        return warnings

    def _knock(self, order: wire.Message) -> None:
        self._routes = {address: address for address in order["addresses"]}
        if self._index:
            self._routes = network.knock(order["addresses"], order["port"], self._token)
        self._is_shared = folder.is_shared(self._job.folder, self._token)
        self._send("knocked", reached=list(self._routes), is_shared=self._is_shared)

    def _run(self, order: wire.Message) -> None:
        job = self._job
        mailbox = Mailbox(Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hydra-trainers-"))))
        mailbox.write_job(job.config, job.notes)
        if self._is_joining:
            argv, log = [sys.executable, *torchrun.WORKER], mailbox.path / "worker.log"
        else:
            place = (self._nodes, self._index, job.config.hw.devices, order["address"], order["port"])
            argv = torchrun.command(sys.executable, *place)
            log = folder.make_logs(job.folder) / f"torchrun-{self._index}.log"
        if self._door:
            self._door.leave_ajar()
        logs = [log, *(handoff.rank_log(job.folder, rank) for rank in order["ranks"][self._index])]
        if self._index in order["mirrored"]:
            self._sent = {path: path.stat().st_size if path.exists() else 0 for path in logs}
        process = torchrun.start([*argv, str(mailbox.path)], self._environment(order), log)
        try:
            has_spoken = self._watch(process, mailbox)
        finally:
            if process.poll() is None:
                torchrun.stop(process)
            self._report(mailbox)
        if process.returncode and not has_spoken:
            where = f"See {log} and the logs beside it." if not self._is_joining else log.read_text()[-2000:]
            raise RunError(f"A worker ended without a word, as when memory runs out. {where}")
        if process.returncode == 0:
            summary = job.folder / "summary.json"
            self._send("done", summary=json.loads(summary.read_text()) if self._is_first and summary.exists() else {})

    def _environment(self, order: wire.Message) -> dict[str, str]:
        hw = self._job.config.hw
        masks = {name: os.environ[name] for name in hw.masks if name in os.environ}
        env = self._before | environment.additions(self._job, self._before, self._nodes, order["first_device"]) | masks
        env.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // (hw.devices or 1))))
        if not self._is_joining and (interface := network.interface_of(self._routes[order["address"]])):
            env.setdefault("GLOO_SOCKET_IFNAME", interface)  # or gloo would go by the hostname
        env["PATH"] = environment.prepend(str(Path(sys.executable).parent), env.get("PATH"))  # for ninja and the like
        for path in filter(None, self._preload.values()):
            env["LD_PRELOAD"] = environment.prepend(path, env.get("LD_PRELOAD"))
        return env

    def _watch(self, process: subprocess.Popen[bytes], mailbox: Mailbox) -> bool:
        """Until the workers end. Returns whether any has reported a failure."""
        has_spoken = False
        while True:
            has_ended = process.poll() is not None
            has_spoken |= self._report(mailbox)
            if has_ended:
                return has_spoken
            with contextlib.suppress(queue.Empty):
                self._order(timeout=0.1)

    def _report(self, mailbox: Mailbox) -> bool:
        for path, sent in self._sent.items():
            if path.exists() and path.stat().st_size > sent:
                with path.open("rb") as file:
                    file.seek(sent)
                    self._send("log", name=path.name, text=file.read().decode(errors="surrogateescape"))
                    self._sent[path] = file.tell()
        failures = mailbox.collect()
        for failure in failures:
            self._fail(failure)
        return bool(failures)

    def _fail(self, failure: Failure) -> None:
        self._send("failure", **asdict(failure) | {"time": failure.time - time.time()})  # clocks differ; ages do not

    def _order(self, timeout: float | None = None) -> wire.Message:
        order = self._orders.get(timeout=timeout)
        if order is None or order["kind"] == "discard":
            if order and self._made:
                self._stack.callback(folder.discard, self._made)
            raise Dismissed
        return order

    def _listen(self) -> None:
        with os.fdopen(os.dup(0), "rb") as orders:  # not sys.stdin, whose lock would be held when Python ends
            for line in orders:
                self._orders.put(json.loads(line))
        self._orders.put(None)

    def _send(self, kind: str, **content: Any) -> None:
        with contextlib.suppress(OSError):  # the launcher is gone, and the workers must still be stopped
            for frame in wire.frames(self._index, {"kind": kind, **content}):
                os.write(sys.stderr.fileno(), frame)


if __name__ == "__main__":
    with contextlib.ExitStack() as held, contextlib.suppress(Dismissed):
        Node(int(sys.argv[1]), held).serve()
