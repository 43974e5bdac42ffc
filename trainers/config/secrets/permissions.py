"""A file that quotes rows is no more readable than the files that they came from."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_ALL_BUT_OWNER = stat.S_IRWXG | stat.S_IRWXO


def restrict(copy: Path, sources: Iterable[Path]) -> None:
    """Take from a file or folder the rights of its group and of others, unless they can read all of `sources`.

    It never adds a right, and leaves another user's file alone.
    """
    status = copy.stat()
    if status.st_uid != os.geteuid():
        return
    denied = _denied_bits(copy, sources)
    if not status.st_mode & denied:
        return
    with contextlib.suppress(OSError):  # Some file systems are read-only, or have no modes.
        contents = [path for path in copy.rglob("*") if not path.is_symlink()]
        for path in [copy, *contents]:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~denied)


def _denied_bits(copy: Path, sources: Iterable[Path]) -> int:
    """Return the bits of mode that the copy must not have."""
    copys_group = None if _has_acl(copy) else copy.stat().st_gid
    files = {source.resolve() for source in sources}
    folders = {folder for file in files for folder in file.parents}
    folders -= set(copy.resolve().parents)  # These guard the copy as well.
    denied = 0
    for file in files:
        denied |= _denied_by(file, copys_group, group_bit=stat.S_IRGRP, others_bit=stat.S_IROTH)
    for folder in folders:
        denied |= _denied_by(folder, copys_group, group_bit=stat.S_IXGRP, others_bit=stat.S_IXOTH)
    return denied


def _denied_by(path: Path, copys_group: int | None, group_bit: int, others_bit: int) -> int:
    """Return the bits of mode of those whom this path keeps out. The two bits are what lets each class through."""
    status = path.stat()
    if _has_acl(path) or not status.st_mode & group_bit:  # Under an ACL the mode does not say who may read.
        return _ALL_BUT_OWNER
    if status.st_mode & others_bit:
        return 0
    return stat.S_IRWXO if status.st_gid == copys_group else _ALL_BUT_OWNER


def _has_acl(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # The file system, or the system, has no such attributes.
        return False
