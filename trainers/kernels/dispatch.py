"""Which form runs. A native form serves a shape only once it has given the portable form's results at that shape."""

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.devices import DTYPES, get_device, is_out_of_memory
from trainers.kernels import probes
from trainers.kernels.native import Unsupported
from trainers.kernels.portable import PortableBackend

log = logging.getLogger(__name__)

PORTABLE = PortableBackend()
# Of a result's norm, by its dtype. Rounding gives about 1e-6, 5e-4 and 4e-3.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class KernelRequest(NamedTuple):
    """An operation, by its trial, and the shape that it is asked for."""

    probe: probes.Probe
    shape: tuple[Hashable, ...]


class _Choices:
    """What has been chosen in this run. Kernels are called from inside stock modules, so a process has just one."""

    def __init__(self, mode: str) -> None:
        self.mode = mode  # hw.kernels
        self.forms: dict[tuple[probes.Probe, tuple[Hashable, ...], torch.dtype, torch.device], PortableBackend] = {}
        self.natives: dict[
            tuple[torch.dtype, torch.device], PortableBackend
        ] = {}  # or the portable form, for want of one
        self.notices: set[str] = set()
        self.survey: set[KernelRequest] | None = None


_state = _Choices("auto")


def start(mode: str, device: torch.device) -> None:
    """Begin a run with hw.kernels=`mode`. The kernels are built now, so that a failure comes before models load."""
    global _state
    _state = _Choices(mode)
    check([KernelRequest(probes.adamw, ())], torch.float32, device)


def select_backend(probe: probes.Probe, like: Tensor, *shape: Hashable) -> PortableBackend:
    """Return the form that runs an operation at this shape, in the dtype and on the device of `like`."""
    if _state.survey is not None:
        _state.survey.add(KernelRequest(probe, shape))
        return PORTABLE
    key = (probe, shape, like.dtype, like.device)
    backend = _state.forms.get(key)
    if backend is None:
        backend = _state.forms[key] = _choose(KernelRequest(probe, shape), like.dtype, like.device)
    return backend


@contextlib.contextmanager
def recording_requests() -> Iterator[set[KernelRequest]]:
    """Note what is asked of the operations, and run them in the portable form, for a model that is not cast yet."""
    outer = _state.survey
    _state.survey = demands = set[KernelRequest]()
    try:
        yield demands
    finally:
        _state.survey = outer


def check(demands: Iterable[KernelRequest], dtype: torch.dtype, device: torch.device) -> None:
    """Choose the forms for what a survey has noted, ahead of their first use."""
    like = torch.empty(0, dtype=dtype, device=device)
    for probe, shape in sorted(demands, key=lambda demand: demand.probe.__name__):
        select_backend(probe, like, *shape)


def backend_name(device: torch.device) -> str:
    """Return what runs on the device: `c`, `triton`, or `portable` if no operation has a native form there."""
    names = {backend.name for _, backend in _chosen_on(device)} - {PORTABLE.name}
    return names.pop() if names else PORTABLE.name


def describe(device: torch.device) -> str:
    """Return the plan's line, which also names the operations that have given way."""
    name = backend_name(device)
    exceptions = sorted({probe.__name__ for probe, backend in _chosen_on(device) if backend.name != name})
    return f"{name}, but portable for {', '.join(exceptions)}" if exceptions else name


def can_replay(device: torch.device) -> bool:
    """Return whether a recording of the decode step that has just run would also serve another KV cache."""
    return all(backend is not PORTABLE for probe, backend in _chosen_on(device) if probe is probes.decode_attention)


def _chosen_on(device: torch.device) -> list[tuple[probes.Probe, PortableBackend]]:
    return [(probe, backend) for (probe, _, _, place), backend in _state.forms.items() if place.type == device.type]


def _choose(demand: KernelRequest, dtype: torch.dtype, device: torch.device) -> PortableBackend:
    if _state.mode == "portable" or dtype not in DTYPES.values():  # A user's module may be in float64.
        return PORTABLE
    if (dtype, device) not in _state.natives:
        _state.natives[dtype, device] = _open(dtype, device)
    backend = _state.natives[dtype, device]
    if backend is PORTABLE:
        return backend
    obstacle = _failure_reason(backend, demand, dtype, device)
    return _give_way(demand.probe.__name__, obstacle) if obstacle else backend


def _open(dtype: torch.dtype, device: torch.device) -> PortableBackend:
    try:
        backend = native_backend(device, dtype)
    except Unsupported as reason:
        return _give_way("The run", str(reason))
    if backend is None and _state.mode == "native":
        raise ConfigError("hw.kernels=native cannot work: this kind of device has only portable ones. Use auto.")
    return backend or PORTABLE


def native_backend(device: torch.device, dtype: torch.dtype) -> PortableBackend | None:
    """Return the device's own form, if its kind has one. Raises Unsupported if that cannot be had on this machine."""
    if get_device(device).is_cpu:
        from trainers.kernels.c import load_backend

        return load_backend(dtype)
    if not get_device(device).has_triton:
        return None
    try:
        from trainers.kernels.triton import TRITON
    except Exception as error:  # A Triton that does not fit the vendor's torch can fail in any way.
        raise Unsupported(f"Triton cannot be imported ({brief(error)})") from error
    return TRITON


def _give_way(what: str, reason: str) -> PortableBackend:
    if _state.mode == "native":
        raise ConfigError(f"{what} cannot use native kernels: {reason}. Mend that, or set hw.kernels=auto.")
    notice = f"{what} uses portable kernels, which give the same results and are slower: {reason}."
    if notice not in _state.notices:
        _state.notices.add(notice)
        log.warning(notice)
    return PORTABLE


@functools.cache
def _failure_reason(
    backend: PortableBackend, demand: KernelRequest, dtype: torch.dtype, device: torch.device
) -> str | None:
    try:
        return compare(backend, demand, dtype, device)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # A compiler or a driver can fail in any way.
        if is_out_of_memory(error):
            raise
        return f"the {backend.name} kernel fails ({brief(error)})"


def compare(backend: PortableBackend, demand: KernelRequest, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return how `backend` differs from the portable one in fp32, if by more than rounding."""
    # The first use of a shape may come during a rollout, or in a layer that is being checkpointed.
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), untouched, get_device(device).exact_fp32():
        results = demand.probe(backend, probes.Inputs(dtype, dtype, device), *demand.shape)
        expected = demand.probe(PORTABLE, probes.Inputs(dtype, torch.float32, device), *demand.shape)
    for got, due in zip(results, expected, strict=True):
        gap = (got.detach().float() - due.detach()).norm().item() / max(due.detach().float().norm().item(), 1e-6)
        tolerance = TOLERANCES[got.dtype] if got.is_floating_point() else 0.0  # Token ids must be equal.
        if not gap <= tolerance:
            return f"the {backend.name} kernel's results differ by {gap:.2g}"
    return None
