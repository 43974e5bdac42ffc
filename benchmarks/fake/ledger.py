"""The bytes of all live storages, and their peak."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from unittest import mock

from torch import UntypedStorage


class Ledger:
    """Counts each storage that it is told of, until that is freed."""

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}  # By the storage's id.
        self._on_host: set[int] = set()

    def add(self, storage: UntypedStorage, is_on_host: bool = False) -> None:
        """Note a storage's size. It may be known already."""
        key = id(storage)
        if key not in self._sizes:
            self._sizes[key] = 0
            weakref.finalize(storage, self._remove, key)
        if is_on_host:
            self._on_host.add(key)
        size = 0 if key in self._on_host else storage.nbytes()
        self.live += size - self._sizes[key]
        self._sizes[key] = size
        self.peak = max(self.peak, self.live)

    def reset_peak(self) -> None:
        gc.collect()
        self.peak = self.live

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """Within it, storages that FSDP and `rollout.offload` free in place are followed too."""
        resize = UntypedStorage.resize_

        def resize_and_count(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self.add(storage)
            return storage

        with mock.patch.object(UntypedStorage, "resize_", resize_and_count):
            yield

    def _remove(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
        self._on_host.discard(key)
