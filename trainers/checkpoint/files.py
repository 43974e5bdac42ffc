"""Folders that appear whole or not at all, and tensors in safetensors shards."""

import contextlib
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainers.engines.base import StateItem

SHARD_BYTES = 2**31  # about as much as is held on the host while writing


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` if the block succeeds."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def write_tensors(folder: Path, items: Iterable[StateItem]) -> None:
    """Files named KIND-N.safetensors, keyed by parameter name."""
    folder.mkdir()
    pending: dict[str, dict[str, Tensor]] = defaultdict(dict)
    size = shard = 0

    def flush() -> None:
        for kind, tensors in pending.items():
            save_file(tensors, folder / f"{kind}-{shard}.safetensors")
        pending.clear()

    for kind, name, tensor in items:
        if size > SHARD_BYTES:
            flush()
            size, shard = 0, shard + 1
        pending[kind][name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    flush()


class TensorReader:
    """Reads what `write_tensors` wrote, one parameter at a time."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, dict[str, Any]] = defaultdict(dict)
        for path in folder.glob("*.safetensors"):
            file = safe_open(path, "pt")
            for name in file.keys():  # noqa: SIM118
                self._files[name][path.stem.rpartition("-")[0]] = file

    def __call__(self, name: str) -> dict[str, Tensor]:
        return {kind: file.get_tensor(name) for kind, file in self._files[name].items()}
