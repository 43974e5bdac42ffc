"""What the command asks of a launcher."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from launchers.job import Job

Summary = dict[str, Any]  # The content of summary.json.

# Blocks until a job of a sweep has the resources to start. They are released when the stack is closed.
Acquire = Callable[["Launcher", contextlib.ExitStack], None]

# Ctrl-C reaches the main thread alone, and this tells the threads of a sweep.
interrupted = threading.Event()


class Launcher(ABC):
    """Starts one job. The constructor checks the launcher's own keys, and reaches no node."""

    nodes: int | None = None  # How many there are, if that is known before the start.
    has_queue = False  # Whether a job may wait for its nodes.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.warnings: list[str] = []  # About its keys. A dry run shows them too.
        self.prefix = ""  # For each line that it shows, where jobs share the terminal.

    @property
    def devices(self) -> int | None:
        """The number of devices on all nodes, if that is known before they are asked."""
        devices_per_node = self.job.config.hw.devices
        if not devices_per_node or not self.nodes:
            return None
        return devices_per_node * self.nodes

    @abstractmethod
    def preview(self) -> dict[str, str]:
        """Return what `run` would start, as texts by their titles, for a dry run."""

    @abstractmethod
    def run(self) -> Summary:
        """Run the job to its end, and return its summary. Raise RunError if it fails."""

    @classmethod
    def sweep_scheduler(cls, launchers: Sequence["Launcher"]) -> Acquire:
        """Return what shares the machines among these jobs of a sweep. By default they run one at a time."""
        lock = threading.Lock()

        def acquire(_: Launcher, stack: contextlib.ExitStack) -> None:
            stack.enter_context(lock)

        return acquire

    def say(self, line: str) -> None:
        """Show a line to the user."""
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.write(f"{self.prefix}{line}".rstrip() + "\n")  # In one piece, since threads share it.
            sys.stdout.flush()
