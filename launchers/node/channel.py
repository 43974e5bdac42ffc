"""The agent's end of its connection to the supervisor."""

import contextlib
import json
import math
import os
import queue
import signal
import sys
import threading
import time
from typing import Any

from launchers.protocol import wire

POLL_SECONDS = 0.1


class Channel:
    """Receives on standard input, and sends on standard error. SIGTERM arrives as the message `stop`."""

    def __init__(self, node_index: int) -> None:
        self.timeout = math.inf  # After so many seconds of silence, the supervisor counts as gone.
        self.is_closed = False
        self._node_index = node_index
        self._inbox: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._last_heard = time.monotonic()
        signal.signal(signal.SIGTERM, lambda *_: self._inbox.put({"kind": "stop"}))
        threading.Thread(target=self._read_messages, daemon=True).start()

    def send(self, kind: str, **content: Any) -> None:
        with contextlib.suppress(OSError):  # The supervisor is gone, and the workers must still be stopped.
            for frame in wire.frames(self._node_index, {"kind": kind, **content}):
                os.write(sys.stderr.fileno(), frame)

    def poll(self) -> wire.Message | None:
        """Return the next message, or None if none comes within a moment."""
        try:
            message = self._inbox.get(timeout=POLL_SECONDS)
        except queue.Empty:
            if time.monotonic() - self._last_heard <= self.timeout:
                return None
            message = {"kind": "closed"}
        if message["kind"] == "closed":
            self.is_closed = True
        return message

    def _read_messages(self) -> None:
        with os.fdopen(os.dup(0), "rb") as stdin:  # The lock of sys.stdin would still be held when Python ends.
            for line in stdin:
                self._last_heard = time.monotonic()
                if line.strip():  # A blank line is a ping.
                    self._inbox.put(json.loads(line))
        self._inbox.put({"kind": "closed"})
