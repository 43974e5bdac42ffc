"""Messages between a launcher and its nodes: JSON lines down their stdin, and frames up their stderr.

Standard output stays the first rank's console. Frames are short because srun breaks up longer lines.
"""

import json
import re
from collections import defaultdict
from typing import Any

Message = dict[str, Any]  # with a `kind`

_MARK = "<hydra-trainers>"
_FRAME = re.compile(rf"(.*){_MARK} (\d+) ([+.])(.*)\|", re.DOTALL)
_FRAME_CHARACTERS = 900


def frames(node: int, message: Message) -> list[bytes]:
    text = json.dumps(message)
    parts = [text[start : start + _FRAME_CHARACTERS] for start in range(0, len(text), _FRAME_CHARACTERS)]
    return [f"{_MARK} {node} {'.' if i == len(parts) else '+'}{part}|\n".encode() for i, part in enumerate(parts, 1)]


class Decoder:
    def __init__(self) -> None:
        self.noise: list[str] = []  # the other lines, as from ssh, srun or a set-up script
        self._pending: dict[int, str] = defaultdict(str)

    def feed(self, line: str) -> tuple[int, Message] | None:
        """The node and the message that this line completes, if it does."""
        match = _FRAME.match(line)
        if other := (match[1] if match else line).strip():
            self.noise = [*self.noise[-50:], other]
        if not match:
            return None
        node = int(match[2])
        self._pending[node] += match[4]
        return (node, json.loads(self._pending.pop(node))) if match[3] == "." else None
