"""The process that runs on each node under every launcher, once the set-up scripts have been sourced.

When its standard input closes or falls silent, it has its workers save and stop. So no worker outlives its launcher,
however that has died.
"""

import contextlib
import dataclasses
import math
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

from launchers.control import grace
from launchers.job import Job
from launchers.node import environment, folder, hardware, status, torchrun
from launchers.node.channel import Channel
from launchers.protocol import network, wire
from launchers.protocol.node_info import NodeInfo
from trainers.config import inputs, python_objects
from trainers.config.checks import check_secrets
from trainers.config.errors import Crash, RunError, brief
from trainers.config.secrets import detection
from trainers.run import run_files, versions
from trainers.run.disk import write_failure
from trainers.run.handoff import Failure, Mailbox
from trainers.run.paths import check_paths

SILENCE_SECONDS = 120  # A launcher on another machine counts as lost if it is silent for longer.


class LaunchCancelled(Exception):
    """The supervisor will not have the workers started."""


class NodeAgent:
    """A node's side of the exchange that `launchers.protocol` describes. `stack` is closed when the agent ends."""

    def __init__(self, index: int, stack: contextlib.ExitStack) -> None:
        self._index = index
        self._stack = stack
        self._channel = Channel(index)
        self._reservation: network.PortReservation | None = None
        self._new_folder: Path | None = None  # The run's folder, if it was not there before.
        self._mirrored_bytes: dict[Path, int] = {}  # How much of each mirrored log the supervisor has.
        self._step_saved_before_stop: int | None = None

    def serve(self) -> None:
        """Answer the supervisor's three requests, and wait until it closes the channel."""
        self._channel.send("hello", hostname=socket.gethostname(), code=versions.code_digests())
        try:
            self._inspect(self._expect("inspect"))
            self._probe(self._expect("probe"))
            self._run_workers(self._expect("start"))
        except RunError as error:
            self._send_failure(Failure.of(error))
        except OSError as error:
            cause = write_failure(error) or Crash(f"The node has failed with {brief(error)}")
            self._send_failure(Failure.of(cause))
        while not self._channel.is_closed:  # Only the supervisor knows how the run as a whole has ended.
            self._poll()

    def _inspect(self, request: wire.Message) -> None:
        """Take the job, fit it to this node, and report what the node has."""
        self._job = job = Job.from_json(request["job"])
        check_secrets(job.config)  # Its batch script may have been submitted by hand.
        hw = job.config.hw
        self._token = request["token"]
        self._is_remote = request["is_remote"]
        self._is_external = request["is_external"]
        if self._is_external:
            self._node_count = math.ceil(int(os.environ["WORLD_SIZE"]) / (hw.devices or 1))
            self._is_first = int(os.environ["RANK"]) == 0
        else:
            self._node_count = request["nodes"]
            self._is_first = self._index == 0
        if request["will_run"] and not (self._is_remote or self._is_external):
            check_paths(job.config)
        if self._is_remote:
            self._channel.timeout = min(SILENCE_SECONDS, hw.timeout_minutes * 60)
            environment.forget_other_hosts(hw)

        # Finding the devices takes the library paths and masks that the workers will have.
        self._inherited_env = dict(os.environ)
        os.environ.update(environment.additions(job, self._inherited_env, self._node_count))
        warnings = hardware.detect(job.config)
        if job.slots:
            environment.confine(hw, job.slots)
        addresses = self._rendezvous_addresses()
        if request["will_run"]:
            self._reserve_folder_and_port(addresses)
        warnings += self._apply_process_settings()

        info = NodeInfo(
            vendor=hw.vendor,
            devices=hw.devices or 1,
            first_device=environment.first_device(hw),
            versions=versions.installed(),
            inputs=inputs.digests(job.config) if self._is_remote else {},
            warnings=warnings,
            addresses=addresses,
            port=self._reservation.port if self._reservation else 0,
        )
        self._channel.send("node_info", **dataclasses.asdict(info))

    def _rendezvous_addresses(self) -> list[str]:
        interface = self._job.config.hw.interface
        if self._node_count > 1:
            return network.addresses(interface)
        if interface:
            network.addresses(interface)  # One node does not use it, but a wrong name is refused all the same.
        return [network.LOOPBACK]

    def _reserve_folder_and_port(self, addresses: list[str]) -> None:
        job = self._job
        if not job.folder.exists():
            self._new_folder = job.folder
        if not self._is_first:
            return
        self._stack.enter_context(folder.claim(job.folder, self._token))
        if not self._is_external:
            self._reservation = network.PortReservation(addresses, job.config.launcher.port, self._token)

    def _apply_process_settings(self) -> list[str]:
        """Find the libraries to preload and raise the limit of open files. Return warnings of what cannot be had."""
        hw = self._job.config.hw
        warnings = []
        self._preloads = []
        for library in dict.fromkeys(hw.preload):
            path = environment.locate(library)
            if path:
                self._preloads.append(path)
            else:
                warnings.append(f"{library} is not installed, so it is not preloaded, and training may be slower.")
        if hw.open_files:
            limit = environment.allow_open_files(hw.open_files)
            if limit < hw.open_files:
                warnings.append(f"Only {limit} open files are allowed, and the profile asks for {hw.open_files}.")
        return warnings

    def _probe(self, request: wire.Message) -> None:
        """Report at which addresses this node reaches the first, and whether the two see the same folder."""
        if self._is_remote and self._is_first:  # The supervisor has by now named any path that only some nodes lack.
            check_paths(self._job.config)
        if self._index == 0:
            self._source_addresses = {address: address for address in request["addresses"]}
        else:
            self._source_addresses = network.probe(request["addresses"], request["port"], self._token)
        shares_folder = folder.is_shared(self._job.folder, self._token)
        self._channel.send("probed", reached=list(self._source_addresses), shares_folder=shares_folder)

    def _run_workers(self, request: wire.Message) -> None:
        job = self._job
        mailbox_dir = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hydra-trainers-"))
        mailbox = Mailbox(Path(mailbox_dir))
        mailbox.write_job(job.config, job.notes)
        if self._is_first:
            folder.note_command(job)
        argv, log = self._worker_command(request, mailbox)
        if self._reservation:
            self._reservation.stop_listening()
        if self._index in request["mirrored"]:
            rank_logs = [run_files.rank_log(job.folder, rank) for rank in request["ranks"][self._index]]
            self._mirrored_bytes = {path: _size_of(path) for path in [log, *rank_logs]}

        objects = python_objects.PythonObjects(request["objects"])
        with python_objects.offered(objects) as variables:
            workers = torchrun.Workers(argv, self._worker_environment(request) | variables, mailbox, log)
            has_failed = self._watch(workers)

        saved_step = folder.last_saved_step(job.folder)
        self._channel.send(
            "ended",
            saved_step=saved_step,
            has_saved=saved_step != self._step_saved_before_stop,
            were_killed=workers.were_killed,
            objects_reply=objects.reply,
        )
        summary = {}
        if self._is_first:
            summary = status.close(job.folder, "failed" if has_failed else "interrupted")
        if not has_failed:
            was_stopped = workers.is_stopping and not workers.have_succeeded
            is_interrupted = was_stopped or summary.get("status") == "interrupted"
            self._channel.send("done", summary=summary, is_interrupted=is_interrupted)

    @property
    def _has_lone_worker(self) -> bool:
        return not self._is_external and not torchrun.is_needed(self._node_count, self._job.config.hw.devices)

    def _worker_command(self, request: wire.Message, mailbox: Mailbox) -> tuple[list[str], Path]:
        """Return the command that starts this node's workers, and the file for its standard error."""
        if self._is_external:
            return [sys.executable, *torchrun.WORKER], mailbox.path / "worker.log"
        if self._has_lone_worker:
            return [sys.executable, *torchrun.WORKER], run_files.rank_log(self._job.folder, 0)
        argv = torchrun.command(
            sys.executable,
            nodes=self._node_count,
            index=self._index,
            devices=self._job.config.hw.devices,
            address=request["address"],
            port=request["port"],
        )
        return argv, folder.make_logs(self._job.folder) / f"torchrun-{self._index}.log"

    def _worker_environment(self, request: wire.Message) -> dict[str, str]:
        hw = self._job.config.hw
        env = dict(self._inherited_env)
        env |= environment.additions(self._job, self._inherited_env, self._node_count, request["first_device"])
        env |= {name: os.environ[name] for name in hw.masks if name in os.environ}
        # This node may have hidden more in the workers' job than the launcher did, after its set-up scripts.
        env[detection.SECRETS_VARIABLE] = self._job.environment()[detection.SECRETS_VARIABLE]

        if self._has_lone_worker:
            env |= torchrun.lone_worker_variables(request["address"], request["port"])
        cores_per_worker = len(os.sched_getaffinity(0)) // (hw.devices or 1)
        env.setdefault("OMP_NUM_THREADS", str(max(1, cores_per_worker)))

        if self._is_external:
            own_address = network.address_towards(os.environ["MASTER_ADDR"])
        else:
            own_address = self._source_addresses[request["address"]]
        interface = network.interface_of(own_address)
        if interface:
            env.setdefault("GLOO_SOCKET_IFNAME", interface)  # Otherwise gloo would go by the hostname.

        env["PATH"] = environment.prepend(str(Path(sys.executable).parent), env.get("PATH"))  # For ninja and the like.
        for path in self._preloads:
            env["LD_PRELOAD"] = environment.prepend(path, env.get("LD_PRELOAD"))
        return env

    def _watch(self, workers: torchrun.Workers) -> bool:
        """Pass requests to the workers and their failures back, until they end. Return whether the run has failed."""
        has_failed = False
        while not workers.have_ended:
            message = self._poll()
            kind = message["kind"] if message else None
            # Failures come first, or a death that came before an abort would pass for its effect.
            for failure in workers.poll():
                self._send_failure(failure)
                has_failed = True
            if kind in ("abort", "discard"):
                workers.abort()
                has_failed = True
            elif kind in ("stop", "closed") and not workers.is_stopping:
                self._step_saved_before_stop = folder.last_saved_step(self._job.folder)
                workers.stop(grace.seconds(self._job), is_renewed=not self._job.config.launcher.grace_seconds)
            self._mirror_logs()
        return has_failed

    def _mirror_logs(self) -> None:
        for path, sent in self._mirrored_bytes.items():
            if _size_of(path) <= sent:
                continue
            with path.open("rb") as file:
                file.seek(sent)
                self._channel.send("log", name=path.name, text=file.read().decode(errors="surrogateescape"))
                self._mirrored_bytes[path] = file.tell()

    def _send_failure(self, failure: Failure) -> None:
        relative = dataclasses.replace(failure, time=failure.time - time.time())  # The machines' clocks differ.
        self._channel.send("failure", **dataclasses.asdict(relative))

    def _expect(self, kind: str) -> wire.Message:
        """Wait for the next message and return it. One of another kind cancels the launch."""
        message = None
        while message is None:
            message = self._poll()
        if message["kind"] != kind:
            raise LaunchCancelled
        return message

    def _poll(self) -> wire.Message | None:
        message = self._channel.poll()
        if message and message["kind"] == "discard" and self._new_folder:
            self._stack.callback(folder.discard, self._new_folder)
        return message


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


if __name__ == "__main__":
    with contextlib.ExitStack() as stack, contextlib.suppress(LaunchCancelled):
        NodeAgent(int(sys.argv[1]), stack).serve()
