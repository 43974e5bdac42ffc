"""What a call does outside Python's memory that could reach another call, as audit events show it."""

import os
import platform
import sys
from pathlib import Path
from typing import Any

_OBSTACLES = {
    "makes a folder or a link": ("os.mkdir", "os.link", "os.symlink"),
    "changes files": ("os.remove", "os.rename", "os.rmdir", "os.truncate", "fcntl.flock", "fcntl.lockf"),
    "opens a database": ("sqlite3.connect",),
    "changes its working directory": ("os.chdir",),
    "changes environment variables": ("os.putenv", "os.unsetenv"),
    "starts a process": ("os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"),
    "starts a thread": ("_thread.start_new_thread", "_thread.start_joinable_thread"),
}
_OBSTACLE_OF_EVENT = {event: obstacle for obstacle, events in _OBSTACLES.items() for event in events}


class SideEffects:
    """Judges the audit events of calls. They may read files, and append to a log that none of them reads."""

    EVENTS = frozenset({"open", *_OBSTACLE_OF_EVENT})

    def __init__(self) -> None:
        self._read: set[Path] = set()
        self._appended: set[Path] = set()
        # Neither of these should count against the function.
        sys.dont_write_bytecode = True  # Clients import their parts at the first request.
        platform.platform()  # It runs `uname` once, and OpenAI's client asks for it.

    def obstacle(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        """Return why this event makes calls take turns, if it does. That completes the sentence "It ..."."""
        if event == "os.mkdir" and Path(os.fsdecode(arguments[0])).is_dir():
            return None
        if event != "open":
            return _OBSTACLE_OF_EVENT[event]
        file, _, flags = arguments
        if isinstance(file, int) or file == os.devnull:
            return None  # A descriptor was judged when it was opened.

        path = Path(os.fsdecode(file)).absolute()
        access = flags & os.O_ACCMODE
        if access == os.O_RDONLY:
            self._read.add(path)
        elif access == os.O_WRONLY and flags & os.O_APPEND:
            self._appended.add(path)
        else:
            return f"writes the file {path}"
        if path in self._read and path in self._appended:
            return f"appends to {path} and reads it"
        return None
