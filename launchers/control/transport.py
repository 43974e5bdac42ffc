"""A child process through which one node or several are reached: a shell here, ssh, or srun."""

import contextlib
import json
import os
import queue
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass

from launchers import shell
from launchers.job import Job
from launchers.protocol import wire
from trainers.config.errors import ConfigError

Inbox = queue.SimpleQueue[tuple[int, wire.Message]]  # Each message comes with its node's index.


@dataclass(frozen=True)
class NodeCommand:
    """How to start the agents of some nodes."""

    argv: list[str]  # It runs shell.BASH on each of the nodes.
    script: str  # What those shells read.
    nodes: range
    host: str | None = None  # As the user has named it.

    @classmethod
    def local(cls, job: Job) -> "NodeCommand":
        """Return the command for a job whose only node is this machine."""
        return cls(shell.BASH, shell.node_script(job, "0"), range(1))


class Transport:
    """A running NodeCommand. It puts its nodes' messages in the inbox, and last a `closed` of its own.

    `relay` gets each line of the nodes' standard output. Without it they write to that of this process, and may find a
    terminal there.
    """

    def __init__(
        self, command: NodeCommand, env: dict[str, str], inbox: Inbox, relay: Callable[[str], None] | None
    ) -> None:
        self.command = command
        self._inbox = inbox
        self._decoder = wire.Decoder()
        try:
            self._process = subprocess.Popen(
                command.argv,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if relay else None,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C then reaches the launcher alone.
            )
        except OSError as error:
            program = command.argv[0]
            raise ConfigError(f"Cannot run {program}: {error.strerror}. Install it, or change launcher.") from None
        self._readers = [_start_thread(self._read_messages)]
        if relay:
            self._readers.append(_start_thread(lambda: self._relay_output(relay)))
        self._waiter = _start_thread(self._wait_for_exit)
        # A host that does not answer must not block the others.
        _start_thread(lambda: self._write(os.fsencode(command.script)))

    @property
    def is_closed(self) -> bool:
        return not self._waiter.is_alive()

    def send(self, message: wire.Message) -> None:
        self._write(json.dumps(message).encode() + b"\n")

    def ping(self) -> None:
        """Show the agents that the launcher lives."""
        self._write(b"\n")

    def close(self, has_agents: bool) -> None:
        """Close the agents' input, on which they stop. A process that has not started them yet is terminated."""
        if not has_agents:
            self._process.terminate()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def script_error(self) -> str | None:
        """Return the message with which our script has given up on a node, if it has."""
        for line in self._decoder.noise:
            if shell.ERROR in line:
                return line.partition(shell.ERROR)[2]
        return None

    def exit_reason(self) -> str:
        """Return why the process has ended, as far as its last lines tell."""
        return " ".join(self._decoder.noise[-2:]) or f"it ended with status {self._process.returncode}"

    def _write(self, content: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # It has closed, which the inbox will tell.
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def _read_messages(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            decoded = self._decoder.feed(line.decode(errors="replace"))
            if decoded:
                self._inbox.put(decoded)

    def _relay_output(self, relay: Callable[[str], None]) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            relay(line.decode(errors="replace"))

    def _wait_for_exit(self) -> None:
        status = self._process.wait()
        for reader in self._readers:
            reader.join(timeout=2)  # ssh's control master keeps the pipes open.
        self._inbox.put((self.command.nodes[0], {"kind": "closed", "status": status}))


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
