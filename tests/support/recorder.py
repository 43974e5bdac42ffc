"""What a GPU's graphs do, on a CPU: a replay runs the recorded operations on the same tensors, and no Python."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainers.kernels.c import CBackend

WAITING = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2", "histc")


class Recorder(TorchDispatchMode):
    recordings = replays = 0

    def record(self, work):
        calls = self._calls = []
        launch = CBackend.launch

        def noted_launch(*arguments):
            calls.append((launch, arguments, {}, None))
            launch(*arguments)

        with self, mock.patch.object(CBackend, "launch", noted_launch):
            result = work()
        self.recordings += 1

        def replay():
            self.replays += 1
            for operation, arguments, options, results in calls:
                for kept, new in zip(tree_leaves(results), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

        return replay, result

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        if operation.overloadpacket.__name__ in WAITING:
            raise RuntimeError("called a synchronizing operation")
        results = operation(*arguments, **(options or {}))
        self._calls.append((operation, arguments, options or {}, results))
        return results
