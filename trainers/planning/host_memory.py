"""How much of the host's memory this process may use. Slurm and containers limit that through cgroups."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

PROC = Path("/proc/self")


@dataclass(frozen=True)
class _Interface:
    """The names under which one version of cgroups gives its figures."""

    limit_file: str
    usage_file: str
    page_cache_stats: tuple[str, ...]  # In memory.stat, for the cgroup and all below it.


_V1 = _Interface("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Interface("memory.max", "memory.current", ("active_file", "inactive_file"))


def total_bytes() -> int:
    """Return the host's memory, or the lowest limit of this process's cgroups if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def available_bytes() -> int:
    """Return how much more can be allocated before the host, or one of this process's cgroups, runs out."""
    available = psutil.virtual_memory().available
    for limit, used in _limits():
        available = min(available, limit - used)
    return max(available, 0)


def _limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the used bytes of each cgroup that limits this process. Slurm sets it on an ancestor."""
    for interface, folder in _cgroups():
        with contextlib.suppress(OSError):  # Not every cgroup has the memory controller.
            limit = (folder / interface.limit_file).read_text().strip()
            if limit != "max":
                yield int(limit), _used_bytes(interface, folder)


def _used_bytes(interface: _Interface, folder: Path) -> int:
    """Return a cgroup's usage without its page cache, which the kernel drops before it kills anything."""
    used = 0
    with contextlib.suppress(OSError):  # Some sandboxes show a limit and nothing else.
        used = int((folder / interface.usage_file).read_text())
        for line in (folder / "memory.stat").read_text().splitlines():
            name, _, value = line.partition(" ")
            if name in interface.page_cache_stats:
                used -= int(value)
    return max(used, 0)


def _cgroups() -> Iterator[tuple[_Interface, Path]]:
    """Yield the folders of this process's cgroups, and of their ancestors as far as these are mounted."""
    own_paths = _own_paths()
    for interface, mounted_root, mount_point in _mounts():
        own = own_paths.get(interface)
        if own is None or ".." in own.parts or not own.is_relative_to(mounted_root):
            continue  # The mount shows another part of the hierarchy.
        relative = own.relative_to(mounted_root)
        for path in (relative, *relative.parents):
            yield interface, mount_point / path


def _own_paths() -> dict[_Interface, Path]:
    """Return this process's path in each hierarchy that may account for memory. See cgroups(7)."""
    paths = {}
    for line in _proc_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths[_V2] = Path(path)
        elif "memory" in controllers.split(","):
            paths[_V1] = Path(path)
    return paths


def _mounts() -> Iterator[tuple[_Interface, Path, Path]]:
    """Yield the version, the mounted root and the mount point of those hierarchies. See proc_pid_mountinfo(5)."""
    for line in _proc_lines("mountinfo"):
        mount, _, file_system = line.partition(" - ")
        root, mount_point = mount.split(" ")[3:5]
        kind, *_, options = file_system.split(" ")
        if kind == "cgroup2":
            yield _V2, Path(root), Path(mount_point)
        elif kind == "cgroup" and "memory" in options.split(","):
            yield _V1, Path(root), Path(mount_point)


def _proc_lines(name: str) -> list[str]:
    try:
        text = (PROC / name).read_text(errors="surrogateescape")
    except OSError:  # The kernel has no cgroups.
        return []
    return [line for line in text.split("\n") if line]
