"""Folders that appear whole or not at all, and tensors in safetensors shards."""

import contextlib
import errno
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.engines.base import StateItem

SHARD_BYTES = 2**29  # about as much as is held on the host while writing


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` if the block succeeds."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
        _flush(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    """So that no half of it is ever found under its name."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")), ignore_errors=True)


def checksums(folder: Path) -> dict[str, int]:
    """Of the tensors' files, by their paths within the folder."""
    paths = sorted(folder.rglob("*.safetensors"))
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((str(path.relative_to(folder)) for path in paths), pool.map(_crc, paths), strict=True))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def _flush(path: Path) -> None:
    """To the disk, so that a node's crash cannot leave the new name without its content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot, for a folder
            raise
    finally:
        os.close(descriptor)


def write_tensors(folder: Path, items: Iterable[StateItem]) -> dict[str, int]:
    """Files named KIND-N.safetensors, keyed by parameter name. Returns their `checksums` in the folder's parent."""
    sums = {}
    folder.mkdir()
    pending: dict[str, dict[str, Tensor]] = defaultdict(dict)
    size = shard = 0

    def flush() -> None:
        for kind, tensors in pending.items():
            save_file(tensors, path := folder / f"{kind}-{shard}.safetensors")
            sums[f"{folder.name}/{path.name}"] = _crc(path)  # while it is still in the page cache
        pending.clear()

    for kind, name, tensor in items:
        if size > SHARD_BYTES:
            flush()
            size, shard = 0, shard + 1
        pending[kind][name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    flush()
    return sums


class TensorReader:
    """Reads what `write_tensors` wrote, one parameter at a time."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, dict[str, Path]] = defaultdict(dict)
        for path in sorted(folder.glob("*.safetensors")):
            for name in safe_open(path, "pt").keys():  # noqa: SIM118
                self._files[name][path.stem.rpartition("-")[0]] = path

    def __call__(self, name: str) -> dict[str, Tensor]:
        # Opened each time, so that what has been read does not stay mapped.
        return {kind: safe_open(path, "pt").get_tensor(name) for kind, path in self._files[name].items()}
