"""Copies of users' data, such as its tokens, are readable by nobody who cannot read the data itself."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def restrict(copy: Path, sources: Iterable[Path]) -> None:
    """Take from a file or folder the rights of its group and of others, unless they can read all of `sources`.

    It never adds a right, and leaves another user's file alone.
    """
    status = copy.stat()
    if status.st_uid != os.geteuid():
        return
    denied = _denied(sources, group=None if _has_acl(copy) else status.st_gid)
    if not status.st_mode & denied:
        return
    with contextlib.suppress(OSError):  # Some file systems are read-only, or have no modes.
        for path in itertools.chain([copy], copy.rglob("*")):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~denied)


def _denied(sources: Iterable[Path], group: int | None) -> int:
    """Return the bits of mode that a copy which belongs to `group` must not have."""
    files = {source.resolve() for source in sources}
    folders = {folder for file in files for folder in file.parents}
    denied = 0
    for paths, for_group, for_others in ((files, stat.S_IRGRP, stat.S_IROTH), (folders, stat.S_IXGRP, stat.S_IXOTH)):
        for path in paths:
            status = path.stat()
            if _has_acl(path) or not status.st_mode & for_group:  # Under an ACL the mode does not say who may read.
                return stat.S_IRWXG | stat.S_IRWXO
            if not status.st_mode & for_others:
                denied |= stat.S_IRWXO if status.st_gid == group else stat.S_IRWXG | stat.S_IRWXO
    return denied


def _has_acl(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # The file system, or the system, has no such attributes.
        return False
