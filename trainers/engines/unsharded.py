"""What a rank can do alone when it has all of a model's weights, as under ddp and ZeRO's stages 1 and 2."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.data.pack import Pack
from trainers.devices import is_out_of_memory
from trainers.engines.base import DoesNotFit
from trainers.engines.parallel_model import ParallelModel
from trainers.models.base import Model
from trainers.planning.fit import remedies

log = logging.getLogger(__name__)


def load_weights(model: Model, dtype: torch.dtype, frozen_only: bool = False) -> dict[str, Tensor]:
    """Give the parameters their initial values in `dtype`, and return the masters of those that are trained.

    A parameter that several roles share is loaded once.
    """
    parameters: dict[str, Any] = {}
    for name, parameter in model.named_weights():
        is_wanted = not (frozen_only and parameter.requires_grad)
        if is_wanted and not hasattr(parameter, "is_loaded"):
            parameters[name] = parameter

    masters = {}
    for name, value in model.initial_weights(parameters):
        target = parameters[name]
        target.is_loaded = True
        if not value.is_floating_point():  # It is quantized, and so in place already.
            continue
        compute_dtype = value.dtype if model.needs_fp32(name) else dtype
        target.data = value.to(target.device, compute_dtype, copy=True)  # Without a copy it may be a view of its file.
        if not target.requires_grad:
            continue
        if compute_dtype == torch.float32:
            masters[name] = target
        else:
            masters[name] = value.to(target.device, torch.float32, copy=True)
    model.compute_in(dtype)
    return masters


def infer(parallel_model: ParallelModel, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each pack with the model's output on it. A pack that runs out of memory is split, and tried again."""
    model = parallel_model.model
    pending = deque(model.split(samples, parallel_model.micro_tokens))
    while pending:
        pack = pending.popleft()
        try:
            output = model(pack)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not halve_micro_tokens(parallel_model, pack):
                advice = remedies(parallel_model.config)
                raise DoesNotFit(f"One sequence does not fit a device's memory. Try {advice}.") from None
            pending.extendleft(model.split(pack.units, parallel_model.micro_tokens))
            continue
        yield pack, output
        parallel_model.peers.heartbeat()


def halve_micro_tokens(parallel_model: ParallelModel, failed_pack: Any) -> bool:
    """Use smaller packs for the rest of the run, after one has run out of memory. Return False if that cannot help."""
    if not isinstance(failed_pack, Pack) or len(failed_pack.units) == 1 or parallel_model.micro_tokens == 1:
        return False
    too_many = min(parallel_model.micro_tokens, len(failed_pack.tree.tokens))
    micro_tokens = max(1, too_many // 2)
    parallel_model.micro_tokens = micro_tokens
    log.warning(f"Out of memory. This rank goes on as if train.micro_tokens={micro_tokens}, with the same result.")
    return True
