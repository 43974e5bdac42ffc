"""Disks that fail or are not shared, on real ranks. Each is chosen by its `algo._target_`."""

import errno
import os
from unittest import mock

from trainers.algorithms.policy_gradient import PolicyGradient
from trainers.algorithms.supervised import Supervised
from trainers.checkpoint import reading, tensor_files, writing


class Patching:
    def __init__(self, context):
        super().__init__(context)
        self._patches = self.patches() if os.environ.get("RANK", "0") != "0" else []
        for patch in self._patches:
            patch.start()

    def close(self):
        super().close()
        for patch in self._patches:
            patch.stop()


class Unshared(Patching):
    """Only the first rank finds the run's files, and no other may touch a checkpoint's."""

    def patches(self):
        is_shared = writing.is_shared
        return [
            mock.patch.object(writing, "is_shared", lambda folder, peers: is_shared(folder / "elsewhere", peers)),
            mock.patch.object(reading, "_can_see", lambda *_: False),
            mock.patch.object(tensor_files, "save_file", side_effect=AssertionError),
            mock.patch.object(tensor_files, "safe_open", side_effect=AssertionError),
            mock.patch.object(tensor_files, "write_arrays", side_effect=AssertionError),
            mock.patch.object(reading, "load_file", side_effect=AssertionError),
        ]


class WithoutSharedFolder(Unshared, Supervised):
    pass


class RLWithoutSharedFolder(Unshared, PolicyGradient):
    pass


class FullOnLaterRanks(Patching, Supervised):
    """The disk of every rank but the first is full from the second step's save on."""

    def patches(self):
        save_file = tensor_files.save_file

        def refuse(tensors, path, metadata):
            if "step-1" not in str(path):
                raise OSError(errno.ENOSPC, "No space left on device")
            save_file(tensors, path, metadata)

        return [mock.patch.object(tensor_files, "save_file", refuse)]
