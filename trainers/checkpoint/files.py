"""Folders that appear whole or not at all, and tensors in safetensors shards."""

import contextlib
import errno
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.engines.base import StateItem
from trainers.run import checkpoint_record, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint

SHARD_BYTES = 2**29  # about as much as is held on the host while writing


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Give an empty folder beside this one. What a kill leaves of it is removed by the next call."""
    scratch = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Give an empty folder to fill, which becomes `folder` if the block succeeds. It never replaces any content."""
    with scratch_for(folder) as partial:
        yield partial
        settle(partial)
        if folder.is_symlink() and not any(folder.glob("*")):
            folder.unlink()
        partial.rename(folder)
        _flush(folder.parent)


def settle(folder: Path) -> None:
    """Flush a new folder, and give its tensors the mode of any new file. safetensors makes them private."""
    file_mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*.safetensors"):
        if path.is_symlink() or path.stat().st_nlink > 1:
            continue  # It is the user's own base model.
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(file_mode)
    for path in (*folder.rglob("*"), folder):
        _flush(path)


def remove(checkpoint: Path, run: Path) -> None:
    """Delete the files that were written to a checkpoint, and set any others aside."""
    try:
        written = {checkpoint / name for name in ("state.json", *checkpoint_record.read(checkpoint)["files"])}
    except DamagedCheckpoint:
        written = set()
    if checkpoint.is_symlink():  # The user has moved it elsewhere.
        checkpoint.unlink()
        return
    others = [path for path in checkpoint.rglob("*") if path not in written and (path.is_symlink() or path.is_file())]
    run_folder.set_aside(run, checkpoint.name, others)
    # No half of it may ever be found under its name.
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")), ignore_errors=True)


def verify(checkpoint: Path, checksums: Mapping[str, int]) -> None:
    """Raise Damaged unless the files have these checksums, which are keyed by their paths within the checkpoint."""
    for name in checksums:
        if not (checkpoint / name).is_file():
            raise DamagedCheckpoint(f"{name} is missing")
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(_crc, [checkpoint / name for name in checksums])
        for (name, wanted), crc in zip(checksums.items(), found, strict=True):
            if crc != wanted:
                raise DamagedCheckpoint(f"{name} has changed")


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
    """Files named KIND-N.safetensors, keyed by parameter name. Returns their checksums, by ROLE/FILE."""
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
        for path in sorted(folder.glob("*-[0-9]*.safetensors")):
            for name in safe_open(path, "pt").keys():  # noqa: SIM118
                self._files[name][path.stem.rpartition("-")[0]] = path

    def __call__(self, name: str) -> dict[str, Tensor]:
        # Opened each time, so that what has been read does not stay mapped.
        return {kind: safe_open(path, "pt").get_tensor(name) for kind, path in self._files[name].items()}
