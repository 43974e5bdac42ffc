"""Every operation in plain torch. It runs on any device, and native forms are compared with it."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from trainers.kernels.arguments import (
    LEAST_LOG_PROB,
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    BlockTables,
    LayerCache,
    LogitRule,
    TreeMask,
)
from trainers.kernels.portable import decode_attention, draw, pack_attention


class PortableBackend:
    """A native form is a subclass. `operations.py` says what the methods of the same names do."""

    name = "portable"

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, eps)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = states.chunk(2, -1)
        return torch.addcmul(states * cos[:, None], torch.cat([-high, low], -1), sin[:, None])

    def pack_attention(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
        return pack_attention.attend(query, key, value, spec, mask)

    def decode_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
    ) -> Tensor:
        return decode_attention.attend(query, key, value, spec, cache, tables)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return functools.partial(F.linear, weight=weight, bias=bias)

    def softmax_statistics(self, raw: Tensor, rule: LogitRule) -> Tensor:
        """Return [2, rows] in fp32: the log-sum-exp of each row's logits, and the entropy of their softmax."""
        logits = rule(raw)
        total = logits.logsumexp(-1)
        log_probs = (logits - total[:, None]).clamp_(min=LEAST_LOG_PROB)
        # Ascend has no kernel for torch.special.entr, and would compute it on the host.
        return torch.stack([total, -log_probs.exp().mul_(log_probs).sum(-1)])

    def softmax_gradient_(self, raw: Tensor, rule: LogitRule, terms: Tensor) -> Tensor:
        """Replace the head's contiguous raw output with its gradient, and return it.

        `terms` is [3, rows] in fp32: `total`, `constant` and `slope`. A logit whose log-prob is l = logit - total has
        the gradient exp(l) * (constant + slope * l), which then goes back through the rule.
        """
        total, constant, slope = terms[:, :, None]
        logits = rule(raw)
        log_probs = (logits - total).clamp_(min=LEAST_LOG_PROB)
        grad = torch.addcmul(constant, slope, log_probs).mul_(log_probs.exp_())
        return raw.copy_(grad.mul_(rule.slope(logits)))

    def draw(
        self, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return draw.draw(logits, rows, uniforms, temperature, floors)

    def adamw(self, parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
        masters, grads, exp_avgs, exp_avg_sqs, steps, _ = map(list, zip(*parameters, strict=True))
        lr, beta1, beta2, eps, weight_decay, grad_factor = settings
        if grad_factor != 1:
            torch._foreach_mul_(grads, grad_factor)
        adamw(
            *(masters, grads, exp_avgs, exp_avg_sqs, [], steps),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        for one in parameters:
            if one.copy is not None:
                one.copy.copy_(one.master)
