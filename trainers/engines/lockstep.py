"""Keeps the ranks of a sharded engine in step.

Its forward and backward passes hold collectives. So every rank must make the same number of passes, and use the same
parameters in the same order, even if it has fewer samples or its loss has failed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainers.distributed.peers import Peers
from trainers.engines.base import Loss
from trainers.engines.parallel_model import LossSums
from trainers.models.base import Model
from trainers.models.causal_lm import PolicyOutput
from trainers.models.patching import replace_forward


class MicroBatch(NamedTuple):
    """The input of one pass."""

    pack: Any
    is_filler: bool  # It is there only to match the passes of another rank.


def with_filler(
    model: Model, micro_batches: list[MicroBatch], samples: Sequence[Any], peers: Peers, at_least: int
) -> list[MicroBatch]:
    """Return the passes of this rank's `samples`, and then as much filler as gives all ranks the same number."""
    peers.barrier()
    count = len(micro_batches)
    extremes = peers.all_reduce_max({"most": count, "negated fewest": -count})
    fewest = -extremes["negated fewest"]
    wanted = max(int(extremes["most"]), at_least)
    if fewest == wanted:
        return micro_batches

    sample = model.filler()
    if sample is None:
        sample = _borrow_sample(samples, peers)
    filler = MicroBatch(next(model.split([sample], micro_tokens=1)), is_filler=True)
    return micro_batches + [filler] * (wanted - count)


def _borrow_sample(samples: Sequence[Any], peers: Peers) -> Any:
    """Return on every rank the first sample of the last rank that has any."""
    candidate = peers.rank if samples else 0
    lender = int(peers.all_reduce_max({"rank": candidate})["rank"])
    return peers.broadcast_object(lender, samples[0] if peers.rank == lender else None)


class LockstepLoss:
    """A scaled loss that always leads to a backward pass. It is zero for filler, and from its first error on."""

    def __init__(self, loss: Loss, scale: float) -> None:
        self._loss = loss
        self._scale = scale
        self.sums = LossSums()
        self.error: Exception | None = None  # To be raised once all passes are over.

    def __call__(self, output: Any, micro_batch: MicroBatch) -> Tensor:
        if micro_batch.is_filler or self.error is not None:
            return _zero_depending_on(output)
        try:
            value, metrics = self._loss(output, micro_batch.pack)
            self.sums.add(value, metrics)
        except Exception as error:  # The user's code can raise anything.
            self.error = error
            return _zero_depending_on(output)
        if isinstance(output, PolicyOutput):
            # Most losses leave the entropy out. ZeRO-3 must see a gradient reach the same outputs as with filler.
            value = value + _zero_depending_on(output)
        return value * self._scale


def _zero_depending_on(output: Any) -> Tensor:
    """Return a zero whose backward pass reaches every part of the output."""
    return sum(0 * leaf.sum() for leaf in tree_leaves(output) if leaf.requires_grad)  # type: ignore[return-value]


def give_all_parameters_gradients(module: torch.nn.Module) -> None:
    """Make all of the module's gradients arrive at one moment of the backward pass, whichever parameters it has used.

    The module must take a float tensor first.
    """
    module.register_forward_pre_hook(_require_input_gradient)
    replace_forward(module, functools.partial(_forward_with_zero_gradients, module, module.forward))


def _require_input_gradient(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    first, *rest = args
    if first.requires_grad or not torch.is_grad_enabled():
        return args
    return (first.detach().requires_grad_(), *rest)


def _forward_with_zero_gradients(
    module: torch.nn.Module, forward: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any
) -> Any:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return forward(_ZeroGradients.apply(first, *trained), *args, **kwargs)


class _ZeroGradients(torch.autograd.Function):
    """The identity on a module's input. Its backward pass, the module's last, adds zeros to each parameter."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes_and_dtypes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = [gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes_and_dtypes]
        return (gradient, *zeros)
