"""Records the kernels that some work calls on a CPU, so that they can run again without the Python between them.

A tape is to a CPU what a graph is to a GPU. It has torch's operations and our C kernels, each on fixed memory.
"""

import ctypes
import functools
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trainers.kernels.sizes import next_power_of_two

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
# A replay could not follow an operation whose result's shape depends on numbers, or one that reshapes its input.
UNREPEATABLE_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # Unlike `item`, these are no operations of torch's.

Replay = Callable[[], None]


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]  # the new tensors that it returns
    takes_addresses: bool = False


class Tapes:
    """Makes tapes that share the memory for their temporary tensors. They do not keep the weights alive."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        """A tape is valid for as long as the `weights` stay at their addresses."""
        self._weights = {_owner(weight) for weight in weights}
        self._buffers: dict[int, list[UntypedStorage]] = defaultdict(list)  # by their size
        self._mappings: list[mmap.mmap] = []

    def release(self) -> None:
        """Give the buffers' pages back to the system. They keep their addresses, and return when they are written."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def record(self, work: Callable[[], object]) -> Replay | None:
        """Run `work` once. Return what repeats it, or None if its course may depend on the numbers in a tensor."""
        recording = Recording()
        token = active.set(recording)
        try:
            with _HostReads(recording), recording:
                work()
        finally:
            active.reset(token)
        if not recording.is_repeatable:
            return None
        return functools.partial(_run_all, list(self._bind(recording)))

    def _bind(self, recording: "Recording") -> Iterator[Callable[[], object]]:
        """Yield each call on its lasting memory. A buffer is used again as soon as it is free, and so stays cached."""
        owners = [set(map(_owner, _tensors([call.args, call.kwargs, call.results]))) for call in recording.calls]
        last_uses = {owner: index for index, used in enumerate(owners) for owner in used}
        free = defaultdict(list, {size: list(buffers) for size, buffers in self._buffers.items()})
        homes: dict[int, UntypedStorage] = {}

        def moved(tensor: Tensor) -> Tensor:
            owner = _owner(tensor)
            nbytes = tensor.untyped_storage().nbytes()
            if owner in self._weights:
                storage = _storage_of((ctypes.c_char * nbytes).from_address(owner))
            elif owner in recording.temporaries:
                if owner not in homes:
                    size = next_power_of_two(nbytes)
                    homes[owner] = free[size].pop() if free[size] else self._new_buffer(size)
                storage = homes[owner]
            else:
                return tensor
            return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

        for index, call in enumerate(recording.calls):
            args, kwargs, results = tree_map_only(Tensor, moved, (call.args, call.kwargs, call.results))
            if call.takes_addresses:
                addresses = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
                yield functools.partial(_launch, call.function, addresses, args)
            else:
                yield _into(results, call.function, args, kwargs)
            for owner in owners[index] & homes.keys():
                if last_uses[owner] == index:
                    free[homes[owner].nbytes()].append(homes[owner])

    def _new_buffer(self, size: int) -> UntypedStorage:
        self._mappings.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        self._buffers[size].append(_storage_of(self._mappings[-1]))
        return self._buffers[size][-1]


class Recording(TorchDispatchMode):
    """Notes each call that computes something. A view computes nothing, and lasts in the arguments that it becomes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.temporaries: dict[int, Tensor] = {}  # by their owners; being kept, no two have the same
        self.is_repeatable = True

    def add_launch(self, kernel: Callable[..., None], *args: Any) -> None:
        """Note the call of a C kernel, which gets each tensor's address."""
        self.calls.append(_Call(kernel, args, {}, [], takes_addresses=True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # Inference mode hands these over whole, which would hide what they read on the host.
                return func.decompose(*args, **kwargs)
        # These two end `torch.tensor`. Its constant is copied, since the work may go on to change it.
        if func is aten.lift_fresh.default:
            func = aten.clone.default
        if func is aten.detach_.default:
            return args[0]
        returned = func(*args, **kwargs)
        if not _is_repeatable(func, args, returned):
            self.is_repeatable = False
        elif func._schema.is_mutable:
            self.calls.append(_Call(func, args, kwargs, []))
        elif not func.is_view:
            self._add_if_new(func, args, kwargs, list(_tensors(returned)))
        return returned

    def _add_if_new(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        if set(map(_owner, results)) <= set(map(_owner, _tensors(args))):  # Some views are not declared as such.
            return
        self.temporaries |= {_owner(result): result for result in results if result.numel()}
        if func.overloadpacket not in ALLOCATIONS:
            self.calls.append(_Call(func, args, kwargs, results))


active: ContextVar[Recording | None] = ContextVar("recording", default=None)


class _HostReads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            self._recording.is_repeatable = False
        return func(*args, **(kwargs or {}))


def _is_repeatable(func: Any, args: Any, returned: Any) -> bool:
    if func is aten.index.Tensor:  # Only a mask makes its shape depend on numbers.
        return all(index.dtype == torch.int64 for index in _tensors(args[1]))
    gives_tensors = isinstance(returned, Tensor | list | tuple)
    return func.namespace == "aten" and gives_tensors and UNREPEATABLE_TAGS.isdisjoint(func.tags)


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(item)


def _owner(tensor: Tensor) -> int:
    """Return the address of the memory that the tensor shares with its views."""
    return tensor.untyped_storage().data_ptr()


def _storage_of(buffer: Any) -> UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _launch(kernel: Callable[..., None], addresses: list[Any], kept_alive: object) -> None:
    kernel(*addresses)


def _into(results: list[Tensor], func: Any, args: Any, kwargs: Any) -> Callable[[], object]:
    """Return a call of the operation that leaves its new tensors in `results`."""
    if not results:
        return functools.partial(func, *args, **kwargs)
    if func is aten.clone.default:
        return functools.partial(results[0].copy_, args[0])
    out_variant = _out_variant(func)
    if out_variant:
        return functools.partial(out_variant, *args, **kwargs, out=results[0])
    return functools.partial(_call_and_copy, func, args, kwargs, results)


@functools.cache
def _out_variant(func: Any) -> Any:
    """Return the overload that has the same arguments and an `out`, if there is one."""
    wanted = [(argument.name, str(argument.type)) for argument in func._schema.arguments] + [("out", "Tensor")]
    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        if [(argument.name, str(argument.type)) for argument in overload._schema.arguments] == wanted:
            return overload
    return None


def _call_and_copy(function: Callable[..., Any], args: Any, kwargs: Any, results: list[Tensor]) -> None:
    returned = function(*args, **kwargs)
    for result, value in zip(results, _tensors(returned), strict=True):
        result.copy_(value)


def _run_all(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
