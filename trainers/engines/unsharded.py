"""What a holder can do with a model that is whole on its rank, and so needs no other."""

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


def infer(holder: ParallelModel, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    pending = deque(holder.model.split(samples, holder.micro_tokens))
    while pending:
        pack = pending.popleft()
        try:
            output = holder.model(pack)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not shrink(holder, pack):
                raise DoesNotFit(
                    f"One sequence does not fit a device's memory. Try {remedies(holder.config)}."
                ) from None
            pending.extendleft(holder.model.split(pack.samples, holder.micro_tokens))
            continue
        yield pack, output
        holder.peers.heartbeat()


def shrink(holder: ParallelModel, pack: Any) -> bool:
    """After a pack has run out of memory: halve the budget for the rest of the run, if that can help."""
    if not isinstance(pack, Pack) or len(pack.samples) == 1 or holder.micro_tokens == 1:
        return False
    holder.micro_tokens = max(1, min(holder.micro_tokens, len(pack.tree.tokens)) // 2)
    log.warning(
        f"Out of memory. This rank goes on as if train.micro_tokens={holder.micro_tokens}, with the same result."
    )
    return True


def fill(model: Model, dtype: torch.dtype, but_trained: bool = False) -> dict[str, Tensor]:
    """Give the parameters their values in `dtype`, once each however many roles share them. Returns the masters."""
    parameters = {
        name: parameter
        for name, parameter in model.named_weights()
        if not (hasattr(parameter, "is_filled") or (but_trained and parameter.requires_grad))
    }
    masters = {}
    for name, value in model.initial_weights(parameters):
        parameter: Any = parameters[name]
        parameter.is_filled = True
        if not value.is_floating_point():  # quantized, and so loaded already
            continue
        own = value.dtype if model.needs_fp32(name) else dtype
        parameter.data = value.to(parameter.device, own, copy=True)  # or it might stay a view of its file
        if parameter.requires_grad:
            masters[name] = parameter if own == torch.float32 else value.to(parameter.device, torch.float32, copy=True)
    model.compute_in(dtype)
    return masters
