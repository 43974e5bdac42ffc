"""What a GPU's graphs do, on a CPU: a replay runs the recorded operations on the same tensors, and no Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITING = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2", "histc")


class Recorder(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls = None

    @contextlib.contextmanager
    def session(self):
        with self:
            yield

    def begin(self):
        self._calls = []

    def end(self):
        calls, self._calls = self._calls, None

        def replay():
            self.replays += 1
            for operation, arguments, options, results in calls:
                for kept, new in zip(tree_leaves(results), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

        return replay

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        if operation.overloadpacket.__name__ in WAITING:
            raise RuntimeError("called a synchronizing operation")
        results = operation(*arguments, **(options or {}))
        if self._calls is not None:
            self._calls.append((operation, arguments, options or {}, results))
        return results
