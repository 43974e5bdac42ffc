"""How messages travel: as JSON lines down a node's stdin, and as frames up its stderr.

Standard output stays the console of rank 0. Frames are short because srun breaks up longer lines.
"""

import json
import re
from collections import defaultdict
from typing import Any

Message = dict[str, Any]  # Each has a `kind`.

_MARK = "<hydra-trainers>"
_MORE = "+"
_LAST = "."
_FRAME = re.compile(rf"(?P<noise>.*){_MARK} (?P<node>\d+) (?P<flag>[{_MORE}{_LAST}])(?P<text>.*)\|", re.DOTALL)
_FRAME_CHARACTERS = 900
_KEPT_NOISE_LINES = 50


def frames(node: int, message: Message) -> list[bytes]:
    """Return the lines that carry a node's message."""
    text = json.dumps(message)
    lines = []
    for start in range(0, len(text), _FRAME_CHARACTERS):
        end = start + _FRAME_CHARACTERS
        flag = _MORE if end < len(text) else _LAST
        lines.append(f"{_MARK} {node} {flag}{text[start:end]}|\n".encode())
    return lines


class Decoder:
    """Puts messages together from a stream in which the frames of several nodes and other output are mixed."""

    def __init__(self) -> None:
        self.noise: list[str] = []  # The latest other lines, as from ssh, srun or a set-up script.
        self._pending: dict[int, str] = defaultdict(str)

    def feed(self, line: str) -> tuple[int, Message] | None:
        """Return the node and the message that this line completes, if it completes one."""
        frame = _FRAME.match(line)
        noise = frame["noise"] if frame else line
        if noise.strip():
            self.noise = [*self.noise[-_KEPT_NOISE_LINES:], noise.strip()]
        if not frame:
            return None
        node = int(frame["node"])
        self._pending[node] += frame["text"]
        if frame["flag"] == _MORE:
            return None
        return node, json.loads(self._pending.pop(node))
