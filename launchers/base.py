"""What the command asks of a launcher."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from launchers.job import Job

Summary = dict[str, Any]  # as in summary.json

# Waits until a job of a sweep may start. The job gives its place back by closing the stack.
Acquire = Callable[["Launcher", contextlib.ExitStack], None]

# Ctrl-C reaches the main thread alone, and this tells the threads of a sweep.
interrupted = threading.Event()


class Launcher(ABC):
    """Its constructor checks the launcher's own keys, and reaches no node."""

    nodes: int | None = None
    has_queue = False  # where a sweep's jobs can wait

    def __init__(self, job: Job) -> None:
        self.job = job
        self.warnings: list[str] = []  # of its keys, for a dry run too
        self.prefix = ""  # of each line that it shows, where jobs share the terminal

    @property
    def devices(self) -> int | None:
        """Of all nodes, where that is known before they are asked."""
        return self.job.config.hw.devices and self.nodes and self.job.config.hw.devices * self.nodes

    @abstractmethod
    def preview(self) -> dict[str, str]:
        """For dry_run: what `run` would start, by title."""

    @abstractmethod
    def run(self) -> Summary:
        """To the job's end. Raises RunError if it fails."""

    @classmethod
    def sweep_scheduler(cls, launchers: Sequence["Launcher"]) -> Acquire:
        """How a sweep's jobs share the machines. By default, one at a time."""
        lock = threading.Lock()

        def take(_: Launcher, held: contextlib.ExitStack) -> None:
            held.enter_context(lock)

        return take

    def say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.write(f"{self.prefix}{line}".rstrip() + "\n")  # in one piece, since threads share it
            sys.stdout.flush()
