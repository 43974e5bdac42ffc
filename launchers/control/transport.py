"""A process that leads to one node or several: a shell here, ssh, or srun."""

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

Inbox = queue.SimpleQueue[tuple[int, wire.Message]]


@dataclass(frozen=True)
class NodeCommand:
    argv: list[str]  # it runs shell.BASH on each of the nodes
    script: str
    nodes: range
    host: str | None = None  # as the user calls it

    @classmethod
    def local(cls, job: Job) -> "NodeCommand":
        return cls(shell.BASH, shell.node_script(job, "0"), range(1))


class Transport:
    """Puts its nodes' messages in the inbox, and last one of its own, of the kind `closed`."""

    def __init__(
        self, route: NodeCommand, env: dict[str, str], inbox: Inbox, say: Callable[[str], None] | None
    ) -> None:
        """Without `say`, the nodes write to this process's own standard output, and may find a terminal there."""
        self.route, self._inbox, self._decoder = route, inbox, wire.Decoder()
        try:
            self._process = subprocess.Popen(
                route.argv,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if say else None,
                stderr=subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C reaches the launcher alone
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot run {route.argv[0]}: {error.strerror}. Install it, or change launcher."
            ) from None
        self._readers = [_spawn(self._decode), *([_spawn(lambda: self._relay(say))] if say else [])]
        self._waiter = _spawn(self._wait)
        _spawn(lambda: self._write(os.fsencode(route.script)))  # a host that does not answer must not block the rest

    def send(self, order: wire.Message) -> None:
        self._write(json.dumps(order).encode() + b"\n")

    def ping(self) -> None:
        self._write(b"\n")

    def hang_up(self, is_heard: bool) -> None:
        """Nodes stop when their input closes. A link that has not reached them yet is ended."""
        if not is_heard:
            self._process.terminate()
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    @property
    def is_closed(self) -> bool:
        return not self._waiter.is_alive()

    def kill(self) -> None:
        self._process.kill()

    def last_words(self) -> str:
        """Why it closed, as far as it said."""
        noise = self._decoder.noise
        if own := [line.partition(shell.ERROR)[2] for line in noise if shell.ERROR in line]:
            return own[0]
        return " ".join(noise[-2:]) or f"it ended with status {self._process.returncode}"

    def has_own_error(self) -> bool:
        return any(shell.ERROR in line for line in self._decoder.noise)

    def _write(self, content: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has closed, which the inbox will tell
            self._process.stdin.write(content)
            self._process.stdin.flush()

    def _decode(self) -> None:
        for line in self._process.stderr or ():
            if found := self._decoder.feed(line.decode(errors="replace")):
                self._inbox.put(found)

    def _relay(self, say: Callable[[str], None]) -> None:
        for line in self._process.stdout or ():
            say(line.decode(errors="replace"))

    def _wait(self) -> None:
        status = self._process.wait()
        for reader in self._readers:
            reader.join(2)  # ssh's control master keeps the pipes open
        self._inbox.put((self.route.nodes[0], {"kind": "closed", "status": status}))


def _spawn(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
