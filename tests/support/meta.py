"""A GPU that computes nothing: torch's `meta` device, under a mode that counts what the host asks of it."""

import collections
import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import tiny
from trainers.devices import Device

aten = torch.ops.aten
FREE = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "to", "contiguous", "reshape")
MAY_MIX = (aten.copy_.default, aten.index.Tensor)  # an upload, and indices that torch uploads itself


class Counter(TorchDispatchMode):
    """`counts[phase]` has the launches, uploads, replays of graphs, and waits for the device."""

    def __init__(self):
        super().__init__()
        self.counts = collections.defaultdict(collections.Counter)
        self._phase = "other"

    def add(self, what):
        self.counts[self._phase][what] += 1

    @contextlib.contextmanager
    def phase(self, name):
        outer, self._phase = self._phase, name
        self.add("calls")
        try:
            yield
        finally:
            self._phase = outer

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        options = options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        from_host = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if on_device and operation in (aten._local_scalar_dense.default, aten.item.default):
            self.add("waits")
            return 1e-3
        target = options.get("device") or next((one for one in arguments if isinstance(one, torch.device)), None)
        if on_device and target == torch.device("cpu"):
            self.add("waits")
            return made_up(arguments[0])
        # `meta` alone would let a product or an embedding take a tensor of the host's.
        assert not (on_device and from_host) or operation in MAY_MIX, f"{operation} mixes devices"
        result = operation(*arguments, **options)
        if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(result)) or on_device:
            is_new_dtype = operation.overloadpacket is aten.to and result is not arguments[0]
            if from_host:
                self.add("uploads")
            elif is_new_dtype or not (operation.is_view or operation.overloadpacket.__name__ in FREE):
                self.add("launches")
        return result


def made_up(tensor):
    """What the host reads back. No token is a stop token, so every response is as long as it may be."""
    if tensor.is_floating_point():
        return torch.ones(tensor.shape, dtype=tensor.dtype)
    return torch.randint(len(tiny.SPECIAL), tiny.VOCABULARY, tensor.shape, dtype=tensor.dtype)


def gpu(counter):
    class Recorder:
        def record(self, work):
            with counter.phase("graph"):
                return lambda: counter.add("replays"), work()

    class MetaGpu(Device):
        has_triton = True

        def recorder(self):
            return Recorder()

        def synchronize(self):
            counter.add("waits")

        def free_bytes(self):
            return 40 * 2**30

        def peak_bytes(self):
            return 0

    return MetaGpu
