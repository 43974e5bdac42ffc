"""Digests of large files are kept in the cache, so that one rank reads the files, and only at the first start."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trainers.data.cache import Cache, CacheNotWritable

SMALL_BYTES = 2**20  # Less than this is read as fast as an entry of the cache.
SETTLED_SECONDS = 2.0  # Some file systems would give a second edit within this time the same time stamps.


def remembered_digest(kind: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return what `compute` makes of the files' content, without calling it if none has been touched since it was."""
    try:
        statuses = [file.stat() for file in files]
    except OSError:  # `compute` has the message for that.
        return compute()
    is_small = sum(status.st_size for status in statuses) < SMALL_BYTES
    is_fresh = any(time.time() - status.st_ctime < SETTLED_SECONDS for status in statuses)
    if is_small or is_fresh:
        return compute()

    # A tool can set a file's time of modification back, but not its time of change.
    stamps = [[status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in statuses]
    key = [kind, [str(file.resolve()) for file in files], stamps]
    try:
        return Cache().derived_from(files).file("digests", key, lambda path: path.write_text(compute())).read_text()
    except CacheNotWritable:  # A cache that has been prepared may be read-only.
        return compute()
