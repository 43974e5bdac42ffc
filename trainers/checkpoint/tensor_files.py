"""The files of a checkpoint, which are tied to no engine and no number of ranks.

    step-N/
      state.json                 the step, the algorithm's state, the run's identity, and each file's checksum
      ROLE/KIND-I.safetensors    tensors, keyed by parameter name; rank I modulo the number of ranks has written it
      algorithm-R.safetensors    the algorithm's arrays on rank R, if it has any, such as unfinished responses
      untried                    an empty file, until a gradient has shown the weights sound

A role is one of the algorithm's models, such as `actor`. A kind is `weight`, `buffer`, or a part of the optimizer's
state, such as `exp_avg`. Launchers read state.json too, so trainers/run/checkpoint_record.py does that without torch.

In format 2 a tensor may be a shard. The file's metadata then has, under its name, the JSON of its `Placement` in the
whole. In format 1 all are whole, so one reader serves both.
"""

import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import numpy as numpy_files
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.checkpoint import atomic, untried
from trainers.config.secrets import permissions
from trainers.engines.state import Needed, Placement, StatePart
from trainers.run import checkpoint_record
from trainers.run.checkpoint_record import DamagedCheckpoint
from trainers.run.run_files import logs_dir

FILE_BYTES = 2**29  # A rank that does not copy its part first holds about this much on the host while writing.

Arrays = dict[str, np.ndarray]
Checksums = dict[str, int]  # They are keyed by the file's path within the checkpoint.


def write_parts(
    folder: Path, parts: Iterable[StatePart], numbers: Iterator[int], on_file: Callable[[], None]
) -> Checksums:
    """Write a rank's parts into a role's folder, through to the disk. `numbers` are those of no other rank's files."""
    checksums = {}
    for parts_by_kind in _in_batches(parts):
        number = next(numbers)
        for kind, of_kind in parts_by_kind.items():
            path = folder / f"{kind}-{number}.safetensors"
            placements = {part.name: json.dumps(part.placement) for part in of_kind if part.placement}
            save_file({part.name: part.tensor for part in of_kind}, path, placements or None)
            checksums[f"{folder.name}/{path.name}"] = _crc32(path)  # It is still in the page cache.
            atomic.make_file_durable(path)
            on_file()
    return checksums


def write_arrays(folder: Path, rank: int, arrays: Arrays, run: Path) -> Checksums:
    if not arrays:
        return {}
    path = folder / f"algorithm-{rank}.safetensors"
    numpy_files.save_file(arrays, path)
    atomic.make_file_durable(path)
    permissions.restrict(path, [logs_dir(run)])  # Both quote rows.
    return {path.name: _crc32(path)}


def array_files(checksums: Checksums) -> list[str]:
    """Return those of a checkpoint's files that have the algorithm's arrays. All others are in a role's folder."""
    return [name for name in checksums if "/" not in name]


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
        written = {"state.json", untried.MARK, *checkpoint_record.read(checkpoint)["files"]}
    except DamagedCheckpoint:
        written = set()
    atomic.remove(checkpoint, written, run)


class _Stored(NamedTuple):
    path: Path
    placement: Placement | None


class TensorReader:
    """Reads a role's folder, one parameter at a time."""

    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, dict[str, list[_Stored]]] = defaultdict(dict)  # By parameter, and then by kind.
        for path in sorted(folder.glob("*-[0-9]*.safetensors")):
            kind = path.stem.rpartition("-")[0]
            file = safe_open(path, "pt")
            placements = file.metadata() or {}
            for name in file.keys():  # noqa: SIM118
                placement = Placement(*json.loads(placements[name])) if name in placements else None
                self._stored[name].setdefault(kind, []).append(_Stored(path, placement))

    def __call__(self, name: str, needed: Needed | None = None) -> dict[str, Tensor]:
        """Return a parameter's tensors by kind, each in its whole shape. Beyond what is `needed` they may be unset."""
        return {kind: _assemble(name, kind, stored, needed) for kind, stored in self._stored[name].items()}


def _assemble(name: str, kind: str, stored: list[_Stored], needed: Needed | None) -> Tensor:
    # Files are opened each time, so that what has been read does not stay mapped.
    whole = None
    for path, placement in stored:
        if placement is None:
            return safe_open(path, "pt").get_tensor(name)
        wanted = needed(kind) if needed else None
        if whole is not None and wanted and not wanted.may_overlap(placement):
            continue
        shard = safe_open(path, "pt").get_tensor(name)
        if whole is None:
            whole = torch.empty(placement.whole_shape, dtype=shard.dtype)  # Pages that stay unset take no memory.
        if not wanted or wanted.may_overlap(placement):
            placement.view(whole).copy_(shard)
    assert whole is not None
    return whole


def _in_batches(parts: Iterable[StatePart]) -> Iterator[dict[str, list[StatePart]]]:
    """Yield the parts on the host and by kind, about FILE_BYTES at a time."""
    remaining = iter(parts)
    for first in remaining:
        batch = defaultdict(list)
        size = 0
        for part in itertools.chain([first], remaining):
            batch[part.kind].append(part._replace(tensor=part.tensor.cpu().contiguous()))
            size += part.tensor.nbytes
            if size > FILE_BYTES:
                break
        yield batch


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            crc = zlib.crc32(block, crc)
    return crc
