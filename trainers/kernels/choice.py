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
from trainers.kernels import trials
from trainers.kernels.native import Unsupported
from trainers.kernels.portable import Portable

log = logging.getLogger(__name__)

PORTABLE = Portable()
# Of a result's norm, by its dtype. Rounding gives about 1e-6, 5e-4 and 4e-3.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Demand(NamedTuple):
    """An operation, by its trial, and the shape that it is asked for."""

    trial: trials.Trial
    shape: tuple[Hashable, ...]


class _Choices:
    """What has been chosen in this run. Kernels are called from inside stock modules, so a process has just one."""

    def __init__(self, mode: str) -> None:
        self.mode = mode  # hw.kernels
        self.forms: dict[tuple[trials.Trial, tuple[Hashable, ...], torch.dtype, torch.device], Portable] = {}
        self.natives: dict[tuple[torch.dtype, torch.device], Portable] = {}  # or the portable form, for want of one
        self.notices: set[str] = set()
        self.survey: set[Demand] | None = None


_choices = _Choices("auto")


def start(mode: str, device: torch.device) -> None:
    """Begin a run with hw.kernels=`mode`. The kernels are built now, so that a failure comes before models load."""
    global _choices
    _choices = _Choices(mode)
    check([Demand(trials.adamw, ())], torch.float32, device)


def form_for(trial: trials.Trial, like: Tensor, *shape: Hashable) -> Portable:
    """Return the form that runs an operation at this shape, in the dtype and on the device of `like`."""
    if _choices.survey is not None:
        _choices.survey.add(Demand(trial, shape))
        return PORTABLE
    key = (trial, shape, like.dtype, like.device)
    form = _choices.forms.get(key)
    if form is None:
        form = _choices.forms[key] = _choose(Demand(trial, shape), like.dtype, like.device)
    return form


@contextlib.contextmanager
def surveying() -> Iterator[set[Demand]]:
    """Note what is asked of the operations, and run them in the portable form, for a model that is not cast yet."""
    outer = _choices.survey
    _choices.survey = demands = set[Demand]()
    try:
        yield demands
    finally:
        _choices.survey = outer


def check(demands: Iterable[Demand], dtype: torch.dtype, device: torch.device) -> None:
    """Choose the forms for what a survey has noted, ahead of their first use."""
    like = torch.empty(0, dtype=dtype, device=device)
    for trial, shape in sorted(demands, key=lambda demand: demand.trial.__name__):
        form_for(trial, like, *shape)


def form_name(device: torch.device) -> str:
    """Return what runs on the device: `c`, `triton`, or `portable` if no operation has a native form there."""
    names = {form.name for _, form in _chosen_on(device)} - {PORTABLE.name}
    return names.pop() if names else PORTABLE.name


def describe(device: torch.device) -> str:
    """Return the plan's line, which also names the operations that have given way."""
    name = form_name(device)
    exceptions = sorted({trial.__name__ for trial, form in _chosen_on(device) if form.name != name})
    return f"{name}, but portable for {', '.join(exceptions)}" if exceptions else name


def can_replay(device: torch.device) -> bool:
    """Return whether a recording of the decode step that has just run would also serve another KV cache."""
    return all(form is not PORTABLE for trial, form in _chosen_on(device) if trial is trials.decode_attention)


def _chosen_on(device: torch.device) -> list[tuple[trials.Trial, Portable]]:
    return [(trial, form) for (trial, _, _, place), form in _choices.forms.items() if place.type == device.type]


def _choose(demand: Demand, dtype: torch.dtype, device: torch.device) -> Portable:
    if _choices.mode == "portable" or dtype not in DTYPES.values():  # A user's module may be in float64.
        return PORTABLE
    if (dtype, device) not in _choices.natives:
        _choices.natives[dtype, device] = _open(dtype, device)
    form = _choices.natives[dtype, device]
    if form is PORTABLE:
        return form
    obstacle = _obstacle(form, demand, dtype, device)
    return _give_way(demand.trial.__name__, obstacle) if obstacle else form


def _open(dtype: torch.dtype, device: torch.device) -> Portable:
    try:
        form = native_form(device, dtype)
    except Unsupported as reason:
        return _give_way("The run", str(reason))
    if form is None and _choices.mode == "native":
        raise ConfigError("hw.kernels=native cannot work: this kind of device has only portable ones. Use auto.")
    return form or PORTABLE


def native_form(device: torch.device, dtype: torch.dtype) -> Portable | None:
    """Return the device's own form, if its kind has one. Raises Unsupported if that cannot be had on this machine."""
    if get_device(device).is_cpu:
        from trainers.kernels.c import open_form

        return open_form(dtype)
    if not get_device(device).has_triton:
        return None
    try:
        from trainers.kernels.triton import TRITON
    except Exception as error:  # A Triton that does not fit the vendor's torch can fail in any way.
        raise Unsupported(f"Triton cannot be imported ({brief(error)})") from error
    return TRITON


def _give_way(what: str, reason: str) -> Portable:
    if _choices.mode == "native":
        raise ConfigError(f"{what} cannot use native kernels: {reason}. Mend that, or set hw.kernels=auto.")
    notice = f"{what} uses portable kernels, which give the same results and are slower: {reason}."
    if notice not in _choices.notices:
        _choices.notices.add(notice)
        log.warning(notice)
    return PORTABLE


@functools.cache
def _obstacle(form: Portable, demand: Demand, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        return compare(form, demand, dtype, device)
    except Unsupported as reason:
        return str(reason)
    except Exception as error:  # A compiler or a driver can fail in any way.
        if is_out_of_memory(error):
            raise
        return f"the {form.name} kernel fails ({brief(error)})"


def compare(form: Portable, demand: Demand, dtype: torch.dtype, device: torch.device) -> str | None:
    """Run the trial in `form`, and in the portable one in fp32. Returns how they differ, if by more than rounding."""
    # The first use of a shape may come during a rollout, or in a layer that is being checkpointed.
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), untouched, get_device(device).exact_fp32():
        results = demand.trial(form, trials.Inputs(dtype, dtype, device), *demand.shape)
        expected = demand.trial(PORTABLE, trials.Inputs(dtype, torch.float32, device), *demand.shape)
    for got, due in zip(results, expected, strict=True):
        gap = (got.detach().float() - due.detach()).norm().item() / max(due.detach().float().norm().item(), 1e-6)
        tolerance = TOLERANCES[got.dtype] if got.is_floating_point() else 0.0  # Token ids must be equal.
        if not gap <= tolerance:
            return f"the {form.name} kernel's results differ by {gap:.2g}"
    return None
