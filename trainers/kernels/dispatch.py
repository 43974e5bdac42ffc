"""Chooses the backend that runs an operation.

A native backend serves a shape only once it has given the portable backend's results at that shape. `select_backend`
makes that comparison on first use, and gives the notice if it fails.
"""

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, brief
from trainers.devices import DTYPES, get_device, is_out_of_memory
from trainers.kernels import probes
from trainers.kernels.native import Unsupported
from trainers.kernels.portable import PortableBackend
from trainers.kernels.probes import Probe

log = logging.getLogger(__name__)

PORTABLE = PortableBackend()
# As a share of a result's norm, by its dtype. Rounding gives about 1e-6, 5e-4 and 4e-3.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}

ProbeShape = tuple[Hashable, ...]  # the arguments of a probe after its backend and its inputs


class KernelRequest(NamedTuple):
    """An operation, named by its probe, and the shape that it is asked for."""

    probe: Probe
    shape: ProbeShape


@dataclass
class _State:
    """What has been chosen in this run. Kernels are called from inside stock modules, so a process has just one."""

    mode: str  # hw.kernels
    selected: dict[tuple[Probe, ProbeShape, torch.dtype, torch.device], PortableBackend] = field(default_factory=dict)
    # The native backend, or the portable one where there is none.
    candidates: dict[tuple[torch.dtype, torch.device], PortableBackend] = field(default_factory=dict)
    notices: set[str] = field(default_factory=set)
    recorded: set[KernelRequest] | None = None  # within `recording_requests`


_state = _State("auto")


def start(mode: str, device: torch.device) -> None:
    """Begin a run with hw.kernels=`mode`. The kernels are built now, so that a failure comes before models load."""
    global _state
    _state = _State(mode)
    select_backends([KernelRequest(probes.adamw, ())], torch.float32, device)


def select_backend(probe: Probe, like: Tensor, *shape: Hashable) -> PortableBackend:
    """Return the backend that runs an operation at this shape, in the dtype and on the device of `like`."""
    if _state.recorded is not None:
        _state.recorded.add(KernelRequest(probe, shape))
        return PORTABLE
    key = (probe, shape, like.dtype, like.device)
    backend = _state.selected.get(key)
    if backend is None:
        backend = _first_selection(KernelRequest(probe, shape), like.dtype, like.device)
        _state.selected[key] = backend
    return backend


@contextlib.contextmanager
def recording_requests() -> Iterator[set[KernelRequest]]:
    """Collect what is asked of the operations, and run them all portably. This is for a model that is not cast yet."""
    outer = _state.recorded
    requests: set[KernelRequest] = set()
    _state.recorded = requests
    try:
        yield requests
    finally:
        _state.recorded = outer


def select_backends(requests: Iterable[KernelRequest], dtype: torch.dtype, device: torch.device) -> None:
    """Select the backends for these requests ahead of their first use."""
    like = torch.empty(0, dtype=dtype, device=device)
    for probe, shape in sorted(requests, key=lambda request: request.probe.__name__):
        select_backend(probe, like, *shape)


def backend_name(device: torch.device) -> str:
    """Return what runs on the device: `c`, `triton`, or `portable` if no operation has a native kernel there."""
    native_names = {backend.name for _, backend in _selected_on(device)} - {PORTABLE.name}
    return native_names.pop() if native_names else PORTABLE.name


def describe(device: torch.device) -> str:
    """Return the plan's line, which also names the operations that have fallen back."""
    name = backend_name(device)
    fallbacks = {probe.__name__ for probe, backend in _selected_on(device) if backend.name != name}
    if not fallbacks:
        return name
    return f"{name}, but portable for {', '.join(sorted(fallbacks))}"


def can_replay(device: torch.device) -> bool:
    """Return whether a recording of the decode step that has just run would also serve another KV cache."""
    cache_readers = (probes.decode_attention, probes.convolve_step, probes.scan_step)
    return all(backend is not PORTABLE for probe, backend in _selected_on(device) if probe in cache_readers)


def native_backend(device: torch.device, dtype: torch.dtype) -> PortableBackend | None:
    """Return the native backend of the device's kind, if it has one. Raise Unsupported if this machine cannot."""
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


def compare(backend: PortableBackend, request: KernelRequest, dtype: torch.dtype, device: torch.device) -> str | None:
    """Run a probe in `backend`, and portably in fp32. Return how the results differ, if by more than rounding."""
    probe, shape = request
    # The first use of a shape may come during a rollout, or in a layer that is being checkpointed.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), plain_saving, get_device(device).exact_fp32():
        results = probe(backend, probes.Inputs(rounded_to=dtype, dtype=dtype, device=device), *shape)
        references = probe(PORTABLE, probes.Inputs(rounded_to=dtype, dtype=torch.float32, device=device), *shape)
    for result, reference in zip(results, references, strict=True):
        error = _relative_error(result.detach(), reference.detach())
        tolerance = TOLERANCES[result.dtype] if result.is_floating_point() else 0.0  # Token ids must be equal.
        if not error <= tolerance:  # A NaN fails too.
            return f"the {backend.name} kernel's results differ by {error:.2g}"
    return None


def _relative_error(result: Tensor, reference: Tensor) -> float:
    distance = (result.float() - reference).norm().item()
    return distance / max(reference.float().norm().item(), 1e-6)


def _selected_on(device: torch.device) -> Iterator[tuple[Probe, PortableBackend]]:
    for (probe, _, _, selected_device), backend in _state.selected.items():
        if selected_device.type == device.type:
            yield probe, backend


def _first_selection(request: KernelRequest, dtype: torch.dtype, device: torch.device) -> PortableBackend:
    if _state.mode == "portable" or dtype not in DTYPES.values():  # A user's module may be in float64.
        return PORTABLE
    if (dtype, device) not in _state.candidates:
        _state.candidates[dtype, device] = _load_candidate(dtype, device)
    candidate = _state.candidates[dtype, device]
    if candidate is PORTABLE:
        return PORTABLE
    reason = _failure_reason(candidate, request, dtype, device)
    if reason:
        return _fall_back(request.probe.__name__, reason)
    return candidate


def _load_candidate(dtype: torch.dtype, device: torch.device) -> PortableBackend:
    try:
        backend = native_backend(device, dtype)
    except Unsupported as reason:
        return _fall_back("The run", str(reason))
    if backend is None and _state.mode == "native":
        raise ConfigError("hw.kernels=native cannot work: this kind of device has only portable ones. Use auto.")
    return backend or PORTABLE


@functools.cache
def _failure_reason(
    backend: PortableBackend, request: KernelRequest, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Return why the backend must not serve the request, or None if it may."""
    try:
        return compare(backend, request, dtype, device)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # A compiler or a driver can fail in any way.
        if is_out_of_memory(error):
            raise
        return f"the {backend.name} kernel fails ({brief(error)})"


def _fall_back(subject: str, reason: str) -> PortableBackend:
    """Return the portable backend, with one notice. Under hw.kernels=native, stop the run instead."""
    if _state.mode == "native":
        raise ConfigError(f"{subject} cannot use native kernels: {reason}. Mend that, or set hw.kernels=auto.")
    notice = f"{subject} uses portable kernels, which give the same results and are slower: {reason}."
    if notice not in _state.notices:
        _state.notices.add(notice)
        log.warning(notice)
    return PORTABLE
