"""Format 1 of a checkpoint, which is tied to no engine and no number of ranks.

    step-N/
      state.json                 the step, the algorithm's state, the run's identity, and each file's checksum
      ROLE/KIND-K.safetensors    whole tensors, keyed by parameter name
      algorithm.safetensors      the arrays in the algorithm's state, if it has any, such as unfinished responses

A role is one of the algorithm's models, such as `actor`. A kind is `weight`, `buffer`, or a part of the optimizer's
state, such as `exp_avg`. Launchers read state.json too, so trainers/run/checkpoint_record.py does that without torch.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as numpy_files
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.checkpoint import atomic
from trainers.config.secrets import permissions
from trainers.engines.base import StateItem
from trainers.run import checkpoint_record
from trainers.run.checkpoint_record import DamagedCheckpoint, Record
from trainers.run.run_files import logs_dir

SHARD_BYTES = 2**29  # About this much is held on the host while writing.
ARRAYS_FILE = "algorithm.safetensors"

Checksums = dict[str, int]  # They are keyed by the file's path within the checkpoint.


def write(checkpoint: Path, record: Record, state_of: Callable[[str], Iterable[StateItem]]) -> Checksums:
    """Write the record and the state of each of its roles, whole or not at all."""
    checksums: Checksums = {}
    with atomic.creating(checkpoint) as folder:
        for role in record["roles"]:
            checksums |= _write_role(folder / role, state_of(role))
        state, arrays = split_arrays(record["algorithm"])
        if arrays:
            numpy_files.save_file(arrays, folder / ARRAYS_FILE)
            permissions.restrict(folder / ARRAYS_FILE, [logs_dir(checkpoint.parent.parent)])  # Both quote rows.
            checksums[ARRAYS_FILE] = _crc32(folder / ARRAYS_FILE)
        checkpoint_record.write(folder, record | {"algorithm": state, "files": checksums})
    return checksums


def split_arrays(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the part of an algorithm's state that is JSON, and its arrays."""
    arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    return {name: value for name, value in state.items() if name not in arrays}, arrays


def read_arrays(checkpoint: Path) -> dict[str, np.ndarray]:
    return numpy_files.load_file(checkpoint / ARRAYS_FILE)


def verify(checkpoint: Path, checksums: Mapping[str, int]) -> None:
    """Raise DamagedCheckpoint unless the files have these checksums."""
    for name in checksums:
        if not (checkpoint / name).is_file():
            raise DamagedCheckpoint(f"{name} is missing")
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(_crc32, [checkpoint / name for name in checksums])
        for (name, expected), actual in zip(checksums.items(), found, strict=True):
            if actual != expected:
                raise DamagedCheckpoint(f"{name} has changed")


def remove(checkpoint: Path, run: Path) -> None:
    """Delete the files that were written to a checkpoint, and set any others aside."""
    try:
        written = {"state.json", *checkpoint_record.read(checkpoint)["files"]}
    except DamagedCheckpoint:
        written = set()
    atomic.remove(checkpoint, written, run)


class TensorReader:
    """Reads a role's folder, one parameter at a time."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, dict[str, Path]] = defaultdict(dict)  # By parameter, and then by kind.
        for path in sorted(folder.glob("*-[0-9]*.safetensors")):
            kind = path.stem.rpartition("-")[0]
            for name in safe_open(path, "pt").keys():  # noqa: SIM118
                self._files[name][kind] = path

    def __call__(self, name: str) -> dict[str, Tensor]:
        """Return a parameter's tensors by kind."""
        # Files are opened each time, so that what has been read does not stay mapped.
        return {kind: safe_open(path, "pt").get_tensor(name) for kind, path in self._files[name].items()}


def _write_role(folder: Path, items: Iterable[StateItem]) -> Checksums:
    folder.mkdir()
    checksums: Checksums = {}
    tensors_by_kind: dict[str, dict[str, Tensor]] = defaultdict(dict)
    shard = 0
    shard_bytes = 0
    for kind, name, tensor in items:
        if shard_bytes > SHARD_BYTES:
            checksums |= _write_shard(folder, shard, tensors_by_kind)
            tensors_by_kind.clear()
            shard += 1
            shard_bytes = 0
        tensors_by_kind[kind][name] = tensor.cpu().contiguous()
        shard_bytes += tensor.nbytes
    return checksums | _write_shard(folder, shard, tensors_by_kind)


def _write_shard(folder: Path, shard: int, tensors_by_kind: Mapping[str, dict[str, Tensor]]) -> Checksums:
    checksums = {}
    for kind, tensors in tensors_by_kind.items():
        path = folder / f"{kind}-{shard}.safetensors"
        save_file(tensors, path)
        checksums[f"{folder.name}/{path.name}"] = _crc32(path)  # It is still in the page cache.
    return checksums


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            crc = zlib.crc32(block, crc)
    return crc
