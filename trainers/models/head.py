"""From hidden states to log-probs, a slice of the vocabulary at a time.

The backward pass finds the first slices kept, up to a fixed size, and computes the others again.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.config.memory import KEPT_LOGITS
from trainers.models.attention import soft_cap

CPU_LOGITS = 2**20  # a slice stays in the cache
ACCELERATOR_LOGITS = 2**26  # a slice fills the device
MIN_WIDTH = 256
LOG2_E = math.log2(math.e)  # exp2 is as fast on every CPU; exp is up to three times slower


@dataclass(frozen=True)
class LogitRule:
    """What a model does to the output of its head, and the temperature after that."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: Tensor) -> Tensor:
        logits = soft_cap(_times(raw.float(), self.scale), self.softcap)
        return _times(logits, 1 / self.temperature)

    def slope(self, logits: Tensor | None) -> Tensor | float:
        """The rule's derivative. Under a soft cap it depends on the rule's output."""
        linear = self.scale / self.temperature
        if logits is None or not self.softcap:
            return linear
        return linear * (1 - (logits * (self.temperature / self.softcap)) ** 2)


class Head(torch.nn.Linear):
    """Scores within its own forward, since under ZeRO-3 its weight exists nowhere else."""

    def forward(self, hidden: Tensor, scoring: tuple[LogitRule, Tensor, Tensor] | None = None) -> Any:
        """With `scoring`: each target's log-prob after `hidden[source]`, and the entropy, which has no gradient."""
        if scoring is None:
            return super().forward(hidden)
        rule, sources, targets = scoring
        needed, rows = sources.unique(return_inverse=True)
        hidden = hidden.index_select(0, needed)
        return _LogProbs.apply(hidden, self.weight, self.bias, rule, rows, targets, torch.is_grad_enabled())


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        rows: Tensor,
        targets: Tensor,
        keeps: bool,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_zeros(len(targets), dtype=torch.float32)
        totals, means = [], []  # each slice's log-sum-exp, and its mean logit under its own softmax
        ctx.kept = {}
        for part in _slices(hidden, weight):
            logits = _logits(hidden, weight, bias, rule, part)
            inside, columns = _locate(targets, part)
            picked += logits[rows, columns] * inside
            top = logits.amax(-1, keepdim=True)
            weights = torch.add(top * -LOG2_E, logits, alpha=LOG2_E, out=logits).exp2()
            mass = weights.sum(-1)
            totals.append(top[:, 0] + mass.log())
            means.append(top[:, 0] + logits.mul_(weights).sum(-1) / (mass * LOG2_E))
            if keeps and not rule.softcap and part.stop * len(hidden) <= KEPT_LOGITS:
                ctx.kept[part.start] = weights, top
        total = torch.stack(totals).logsumexp(0)
        entropy = (torch.stack(totals).softmax(0) * (total - torch.stack(means))).sum(0)[rows]
        ctx.save_for_backward(hidden, weight, bias, rows, targets, total)
        ctx.rule = rule
        ctx.mark_non_differentiable(entropy)
        return picked - total[rows], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, total = ctx.saved_tensors
        row_grad = torch.zeros_like(total).index_add_(0, rows, grad)[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for part in _slices(hidden, weight):
            if part.start in ctx.kept:
                weights, top = ctx.kept.pop(part.start)
                slope, logit_grad = ctx.rule.slope(None), weights.mul_((top - total[:, None]).exp() * -row_grad)
            else:
                logits = _logits(hidden, weight, bias, ctx.rule, part)
                slope = ctx.rule.slope(logits)
                logit_grad = logits.sub_(total[:, None]).mul_(LOG2_E).exp2_().mul_(-row_grad)
            inside, columns = _locate(targets, part)
            logit_grad.index_put_((rows, columns), grad * inside, accumulate=True)
            raw_grad = _times(logit_grad, slope).to(hidden.dtype)
            if raw_grad.dtype == torch.float32:
                hidden_grad.addmm_(raw_grad, weight[part])
            else:
                hidden_grad += raw_grad @ weight[part]
            if weight_grad is not None:
                torch.mm(raw_grad.T, hidden, out=weight_grad[part])
            if bias_grad is not None:
                bias_grad[part] = raw_grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    budget = CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS
    width = max(1, budget // max(len(hidden), 1) // MIN_WIDTH) * MIN_WIDTH
    return (slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width))


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rule: LogitRule, part: slice) -> Tensor:
    return rule(F.linear(hidden, weight[part], None if bias is None else bias[part]))


def _locate(targets: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Which targets lie in a slice, and a column for each: any valid one for the others."""
    inside = (targets >= part.start) & (targets < part.stop)
    return inside, (targets - part.start) * inside


def _times(tensor: Tensor, factor: Tensor | float) -> Tensor:
    return tensor if isinstance(factor, float) and factor == 1.0 else tensor * factor
