"""The message for a file that cannot be written."""

import errno
import io
import traceback

from trainers.config.errors import RunError

_FIXES = {
    errno.ENOSPC: "Make room",
    errno.EDQUOT: "Make room",
    errno.EFBIG: "Raise `ulimit -f`",
    errno.EROFS: "Make its disk writable",
}


def write_failure(error: BaseException) -> RunError | None:
    """Return an error that names the path, the cause and the fix. None means that the disk has refused no write."""
    if not isinstance(error, OSError) or error.errno not in _FIXES:
        return None
    path = error.filename or _file_being_written(error) or "a file"
    return RunError(f"Cannot write {path}: {error.strerror}. {_FIXES[error.errno]}, and run the command again.")


def _file_being_written(error: OSError) -> str | None:
    """Return the name of the file that the nearest caller holds open for writing.

    Python names the file when opening fails, but not when writing does.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        for value in reversed(list(frame.f_locals.values())):
            if isinstance(value, io.IOBase) and getattr(value, "mode", "r") not in ("r", "rb"):
                return str(getattr(value, "name", ""))
    return None
