"""Where passes hold collectives, every rank must make as many, and use the same parameters in the same order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainers.distributed.peers import Peers
from trainers.engines.base import Loss
from trainers.engines.parallel_model import add_up
from trainers.models.base import Model
from trainers.models.causal_lm import PolicyOutput

Pass = tuple[Any, bool]  # a pack, and whether it is real and not filler


def even_passes(model: Model, samples: Sequence[Any], micro_tokens: int, peers: Peers, at_least: int) -> list[Pass]:
    packs = list(model.split(samples, micro_tokens))
    peers.barrier()
    counts = peers.all_gather_object(len(packs))
    if min(counts) == (count := max(*counts, at_least)):
        return [(pack, True) for pack in packs]
    if (sample := model.filler()) is None:
        sample = peers.all_gather_object(samples[0] if peers.rank == counts.index(count) else None)[counts.index(count)]
    filler = next(model.split([sample], micro_tokens))
    return [(pack, True) for pack in packs] + [(filler, False)] * (count - len(packs))


def loss_of(output: Any, one: Pass, loss: Loss, sums: dict[str, Tensor]) -> Tensor:
    """Filler has a backward pass, and a gradient of zero."""
    pack, is_real = one
    if not is_real:
        return _zero_from(output)
    value, metrics = loss(output, pack)
    add_up(sums, value, metrics)
    if isinstance(output, PolicyOutput):
        # Most losses leave the entropy out. ZeRO-3 must see a gradient reach the same outputs as in a pass of filler.
        return value + _zero_from(output)
    return value


def _zero_from(output: Any) -> Tensor:
    """Return a zero that depends on every part of the output."""
    return sum(0 * leaf.sum() for leaf in tree_leaves(output) if leaf.requires_grad)  # type: ignore[return-value]


def anchor(module: torch.nn.Module) -> None:
    """Give all of the module's parameters a gradient at one moment of the backward pass, whichever it has used."""
    module.register_forward_pre_hook(_needing_gradient)
    module.forward = functools.partial(_anchored, module, module.forward)


def _needing_gradient(_: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    first, *rest = arguments
    return (
        (first.detach().requires_grad_(), *rest) if torch.is_grad_enabled() and not first.requires_grad else arguments
    )


def _anchored(module: torch.nn.Module, forward: Callable[..., Any], first: Tensor, *rest: Any, **options: Any) -> Any:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return forward(_Anchor.apply(first, *trained), *rest, **options)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, *parameters: Tensor) -> Tensor:
        ctx.forms = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.forms)
