"""Fake tensors: large ones have a shape and an address, but their pages are never touched and nothing is computed.

Like torch's `FakeTensorMode`, this takes each result's shape from the `meta` kernel. Unlike it, it leaves small tensors
real, and all of them plain. So code that reads an index, a norm or an address runs unchanged, DeepSpeed's among it.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.fake.ledger import Ledger

# A storage of more bytes has no values. Integers are real for longer, since they index and carry pickles.
MAX_REAL_FLOATS = 2**16
MAX_REAL_INTEGERS = 2**24

aten = torch.ops.aten
_MOVE_NO_VALUES = (aten.set_, aten.resize_, aten._unsafe_view, torch.ops._c10d_functional.wait_tensor)
_UNINITIALIZED = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)


class FakeTensors(TorchDispatchMode):
    """Within it, operations on large tensors only allocate their results. All that is allocated goes in the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._meta_results: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape.
            return operation(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A DTensor comes back here with its local part.
        if operation.is_view or operation.overloadpacket in _MOVE_NO_VALUES or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)

        is_on_host = kwargs.pop("pin_memory", False)
        inputs = _tensors_in([args, list(kwargs.values())])
        if kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs):
            return operation(*args, **kwargs)
        if any(map(_is_fake, inputs)) or _makes_fake(operation, args, kwargs):
            result = self._pretend(operation, args, kwargs)
        else:
            result = operation(*args, **kwargs)
            if operation.overloadpacket in _UNINITIALIZED:
                result.zero_()  # A stray NaN would make the engine skip its step.
        for tensor in _tensors_in(result):
            self._ledger.add(tensor.untyped_storage(), is_on_host)
        return result

    def _pretend(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return results of the right shapes, without reading or writing a value."""
        if operation is aten._local_scalar_dense.default:
            return 0.0
        if operation.namespace == "c10d":  # The fake group would copy this rank's part into its results.
            return operation(*tree_map_only(Tensor, lambda tensor: tensor.new_empty(*tensor.shape, 0), args), **kwargs)

        key = (operation, _signature(args), _signature(list(kwargs.items())))
        if key not in self._meta_results:  # It also checks the shapes, of an operation in place too.
            self._meta_results[key] = _run_on_meta(operation, args, kwargs)

        returns = operation._schema.returns
        if returns and returns[0].alias_info:
            return kwargs.get("out", args[0])
        return tree_map_only(Tensor, _allocate_like, self._meta_results[key])


def _is_too_large(size: int, dtype: torch.dtype) -> bool:
    return size > (MAX_REAL_FLOATS if dtype.is_floating_point else MAX_REAL_INTEGERS)


def _is_fake(tensor: Tensor) -> bool:
    # FSDP frees a storage under its tensor, so the tensor can be the larger of the two.
    return _is_too_large(max(tensor.untyped_storage().nbytes(), tensor.nbytes), tensor.dtype)


def _makes_fake(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the operation, such as `zeros`, is asked for a large tensor by its size."""
    for declared, value in zip(operation._schema.arguments, args, strict=False):
        if declared.name == "size":
            dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.float32)
            return _is_too_large(math.prod(value) * dtype.itemsize, dtype)
    return False


def _run_on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    if operation.overloadpacket is aten._grouped_mm:  # The meta kernel takes only bf16, and a model is built in fp32.
        left, right, *others = args
        return operation(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return operation(*args, **kwargs)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate_like(meta: Tensor) -> Tensor:
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
    return tensor if _is_fake(tensor) else tensor.zero_()


def _tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists. It is several times faster than `tree_leaves`."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _signature(value: Any) -> Any:
    """Return all of an argument that can decide a result's shape."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
