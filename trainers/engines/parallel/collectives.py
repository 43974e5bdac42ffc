"""Collectives with a gradient, for the parallelism that DTensor does not express."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(rows: Tensor, group: Any, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Send each rank a run of the rows, and return those that arrive, in rank order. By default the runs are equal."""
    return _AllToAll.apply(rows, group, sent, received)


def sum_over(tensor: Tensor, group: Any, *, forward: bool, backward: bool) -> Tensor:
    """Sum the tensor over the group, or its gradient, or both.

    The gradient needs no sum where all ranks go on to compute the same loss.
    """
    return _Sum.apply(tensor, group, forward, backward)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.reverse = (group, received, sent)
        output = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.reverse), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, forward: bool, backward: bool) -> Tensor:
        ctx.group = group
        ctx.sums_gradient = backward
        return _summed(tensor, group) if forward else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.sums_gradient:
            gradient = _summed(gradient, ctx.group)
        return gradient, None, None, None


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
