"""What runs on each node under every launcher, once the set-up scripts have been sourced.

It takes three orders in turn: `survey`, `knock` and `start`. When its standard input closes or falls silent, it has
its workers save and stop, so no worker outlives a launcher, however that died.
"""

import contextlib
import json
import math
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launchers.control import grace
from launchers.job import Job
from launchers.node import environment, folder, hardware, status, torchrun
from launchers.protocol import network, node_info, wire
from trainers.config import hidden, inputs, python_objects
from trainers.config.checks import check_secrets
from trainers.config.errors import Crash, RunError, brief
from trainers.run import run_files, versions
from trainers.run.disk import write_failure
from trainers.run.handoff import Failure, Mailbox

SILENCE_SECONDS = 120  # from a launcher on another machine, after which it is taken for lost


class LaunchCancelled(Exception):
    """The launcher has no more orders."""


class NodeAgent:
    def __init__(self, index: int, stack: contextlib.ExitStack) -> None:
        self._index, self._stack = index, stack
        self._orders: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._made: Path | None = None  # the run's folder, if it was not there before
        self._sent: dict[Path, int] = {}  # how much of each log the launcher has
        self._saved_at_stop: list[int] = []  # the newest checkpoint's step, when the workers were told to stop
        self._last_heard, self._patience = time.monotonic(), math.inf
        self._is_dismissed = False
        signal.signal(signal.SIGTERM, lambda *_: self._orders.put({"kind": "stop"}))
        threading.Thread(target=self._listen, daemon=True).start()

    def serve(self) -> None:
        self._send("hello", hostname=socket.gethostname(), code=versions.code_digests())
        try:
            self._survey(self._order())
            self._knock(self._order())
            self._run(self._order())
        except RunError as error:
            self._fail(Failure.of(error))
        except OSError as error:
            cause = write_failure(error) or Crash(f"The node has failed with {brief(error)}")
            self._fail(Failure.of(cause))
        while not self._is_dismissed:  # only the launcher knows how the run as a whole has ended
            self._next_order()

    def _survey(self, order: wire.Message) -> None:
        job = self._job = Job.from_json(order["job"])
        check_secrets(job.config)  # its batch script may have been submitted by hand
        self._nodes, self._token, self._is_joining = order["nodes"], order["token"], order["is_joining"]
        hw = job.config.hw
        if self._is_joining:
            self._nodes = math.ceil(int(os.environ["WORLD_SIZE"]) / (hw.devices or 1))
        if order["is_remote"]:
            self._patience = min(SILENCE_SECONDS, hw.timeout_minutes * 60)
            environment.forget_other_hosts(hw)
        # The probe needs the library paths and masks that the workers will have.
        self._before = dict(os.environ)
        os.environ.update(environment.additions(job, self._before, self._nodes))
        warnings = hardware.detect(job.config)
        if job.slots:
            environment.confine(hw, job.slots)
        self._is_first = int(os.environ["RANK"]) == 0 if self._is_joining else self._index == 0
        own = network.addresses(hw.interface) if self._nodes > 1 or hw.interface else []
        offered = own if self._nodes > 1 else [network.LOOPBACK]
        self._door = None
        if order["is_for_run"]:
            self._made = None if job.folder.exists() else job.folder
            if self._is_first:
                self._stack.enter_context(folder.claim(job.folder, self._token))
            if self._is_first and not self._is_joining:
                self._door = network.PortReservation(offered, job.config.launcher.port, self._token)
        found = node_info.NodeInfo(
            *(hw.vendor, hw.devices or 1, environment.first_device(hw), versions.installed()),
            inputs.digests(job.config) if order["is_remote"] else {},
            warnings + self._fit_process(),
            offered,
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
            self._routes = network.probe(order["addresses"], order["port"], self._token)
        self._send("knocked", reached=list(self._routes), is_shared=folder.is_shared(self._job.folder, self._token))

    def _run(self, order: wire.Message) -> None:
        job = self._job
        mailbox = Mailbox(Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hydra-trainers-"))))
        mailbox.write_job(job.config, job.notes)
        if self._is_first:
            folder.note_command(job)
        if self._is_joining:
            argv, log = [sys.executable, *torchrun.WORKER], mailbox.path / "worker.log"
        else:
            place = (self._nodes, self._index, job.config.hw.devices, order["address"], order["port"])
            argv = torchrun.command(sys.executable, *place)
            log = folder.make_logs(job.folder) / f"torchrun-{self._index}.log"
        if self._door:
            self._door.stop_listening()
        logs = [log, *(run_files.rank_log(job.folder, rank) for rank in order["ranks"][self._index])]
        if self._index in order["mirrored"]:
            self._sent = {path: path.stat().st_size if path.exists() else 0 for path in logs}
        objects = python_objects.PythonObjects(order["objects"])
        with python_objects.offered(objects) as variables:
            workers = torchrun.Workers(argv, self._environment(order) | variables, mailbox, log)
            has_failed = self._watch(workers)
        saved = run_files.saved_steps(job.folder)[-1:]
        self._send(
            "ended",
            saved=saved,
            has_saved=saved != self._saved_at_stop,
            were_killed=workers.were_killed,
            objects_reply=objects.reply,
        )
        summary = status.close(job.folder, "failed" if has_failed else "interrupted") if self._is_first else {}
        if not has_failed:
            is_cut = summary.get("status") == "interrupted" or (workers.is_stopping and not workers.have_succeeded)
            self._send("done", summary=summary, is_interrupted=is_cut)

    def _environment(self, order: wire.Message) -> dict[str, str]:
        hw = self._job.config.hw
        masks = {name: os.environ[name] for name in hw.masks if name in os.environ}
        env = self._before | environment.additions(self._job, self._before, self._nodes, order["first_device"]) | masks
        # This node may have hidden more in the workers' job than the launcher did, after its set-up scripts.
        env[hidden.VARIABLE] = self._job.environment()[hidden.VARIABLE]
        env.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // (hw.devices or 1))))
        own = network.towards(os.environ["MASTER_ADDR"]) if self._is_joining else self._routes[order["address"]]
        if interface := network.interface_of(own):
            env.setdefault("GLOO_SOCKET_IFNAME", interface)  # or gloo would go by the hostname
        env["PATH"] = environment.prepend(str(Path(sys.executable).parent), env.get("PATH"))  # for ninja and the like
        for path in filter(None, self._preload.values()):
            env["LD_PRELOAD"] = environment.prepend(path, env.get("LD_PRELOAD"))
        return env

    def _watch(self, workers: torchrun.Workers) -> bool:
        """Until the workers end. Returns whether the run has failed."""
        has_failed = False
        while not workers.have_ended:
            kind = self._next_order()["kind"]
            for failure in workers.poll():  # first, or a death that came before an abort would pass for its effect
                self._fail(failure)
                has_failed = True
            if kind in ("abort", "discard"):
                workers.abort()
                has_failed = True
            elif kind in ("stop", "closed") and not workers.is_stopping:
                self._saved_at_stop = run_files.saved_steps(self._job.folder)[-1:]
                workers.stop(grace.seconds(self._job), is_renewed=not self._job.config.launcher.grace_seconds)
            self._mirror_logs()
        return has_failed

    def _mirror_logs(self) -> None:
        for path, sent in self._sent.items():
            if path.exists() and path.stat().st_size > sent:
                with path.open("rb") as file:
                    file.seek(sent)
                    self._send("log", name=path.name, text=file.read().decode(errors="surrogateescape"))
                    self._sent[path] = file.tell()

    def _fail(self, failure: Failure) -> None:
        self._send("failure", **asdict(failure) | {"time": failure.time - time.time()})  # clocks differ; ages do not

    def _order(self) -> wire.Message:
        """The next of the three."""
        while (order := self._next_order())["kind"] == "none":
            pass
        if order["kind"] not in ("survey", "knock", "start"):
            raise LaunchCancelled
        return order

    def _next_order(self) -> wire.Message:
        try:
            order = self._orders.get(timeout=0.1)
        except queue.Empty:
            order = {"kind": "closed" if time.monotonic() - self._last_heard > self._patience else "none"}
        self._is_dismissed |= order["kind"] == "closed"
        if order["kind"] == "discard" and self._made:
            self._stack.callback(folder.discard, self._made)
        return order

    def _listen(self) -> None:
        with os.fdopen(os.dup(0), "rb") as orders:  # not sys.stdin, whose lock would be held when Python ends
            for line in orders:
                self._last_heard = time.monotonic()
                if line.strip():  # a blank line only shows that the launcher lives
                    self._orders.put(json.loads(line))
        self._orders.put({"kind": "closed"})

    def _send(self, kind: str, **content: Any) -> None:
        with contextlib.suppress(OSError):  # the launcher is gone, and the workers must still be stopped
            for frame in wire.frames(self._index, {"kind": kind, **content}):
                os.write(sys.stderr.fileno(), frame)


if __name__ == "__main__":
    with contextlib.ExitStack() as held, contextlib.suppress(LaunchCancelled):
        NodeAgent(int(sys.argv[1]), held).serve()
