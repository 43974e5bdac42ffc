"""Every operation in plain torch. It runs on any device, and native backends are compared with it."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from trainers.kernels.arguments import (
    MIN_LOG_PROB,
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    BlockTables,
    Convolution,
    ConvolutionWindows,
    LayerCache,
    LogitTransform,
    ScanInputs,
    ScanSpec,
    StateCache,
    StateSlots,
    TreeMask,
)
from trainers.kernels.portable import decode_attention, draw, pack_attention, recurrence


class PortableBackend:
    """The base class of all backends. `operations.py` says what the methods of the same names do."""

    name = "portable"

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, eps)

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = states.chunk(2, -1)
        quarter_turned = torch.cat([-high, low], -1)
        return torch.addcmul(states * cos[:, None], quarter_turned, sin[:, None])

    def pack_attention(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
        return pack_attention.attend(query, key, value, spec, mask)

    def decode_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
    ) -> Tensor:
        return decode_attention.attend(query, key, value, spec, cache, tables)

    def convolve(self, inputs: Tensor, convolution: Convolution, windows: ConvolutionWindows) -> Tensor:
        placed = inputs.index_select(0, windows.sources)
        return self.convolve_sequence(placed, convolution).index_select(0, windows.places)

    def convolve_sequence(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        """Convolve tokens in their order. The first `taps - 1` only precede the others, and have no output."""
        return recurrence.convolve(inputs, convolution)

    def convolve_step(self, inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.convolve_step(inputs, convolution, cache, slots)

    def scan(self, inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
        return recurrence.scan(inputs, spec, state)

    def scan_step(self, inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.scan_step(inputs, spec, cache, slots)

    def grouped_product(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        groups = enumerate(itertools.pairwise([0, *ends.tolist()]))
        return torch.cat([rows[start:stop] @ matrices[group] for group, (start, stop) in groups if start < stop])

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return functools.partial(F.linear, weight=weight, bias=bias)

    def softmax_statistics(self, raw: Tensor, transform: LogitTransform) -> Tensor:
        """Return [2, rows] in fp32: the log-sum-exp of each row's logits, and the entropy of their softmax."""
        logits = transform(raw)
        logsumexp = logits.logsumexp(-1)
        log_probs = (logits - logsumexp[:, None]).clamp_(min=MIN_LOG_PROB)
        # Ascend has no kernel for torch.special.entr, and would compute it on the host.
        entropy = -log_probs.exp().mul_(log_probs).sum(-1)
        return torch.stack([logsumexp, entropy])

    def softmax_gradient_(self, raw: Tensor, transform: LogitTransform, terms: Tensor) -> Tensor:
        """Replace the head's contiguous raw output with its gradient, and return it.

        `terms` is [3, rows] in fp32: `logsumexp`, `constant` and `slope`. A logit with log-prob l = logit - logsumexp
        has the gradient exp(l) * (constant + slope * l), which then goes back through the transform.
        """
        logsumexp, constant, slope = terms[:, :, None]
        logits = transform(raw)
        log_probs = (logits - logsumexp).clamp_(min=MIN_LOG_PROB)
        grad = torch.addcmul(constant, slope, log_probs).mul_(log_probs.exp_())
        return raw.copy_(grad.mul_(transform.derivative(logits)))

    def draw(
        self, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return draw.draw(logits, rows, uniforms, temperature, floors)

    def adamw(self, parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
        grads = [parameter.grad for parameter in parameters]
        if settings.grad_factor != 1:
            torch._foreach_mul_(grads, settings.grad_factor)
        adamw(
            params=[parameter.master for parameter in parameters],
            grads=grads,
            exp_avgs=[parameter.exp_avg for parameter in parameters],
            exp_avg_sqs=[parameter.exp_avg_sq for parameter in parameters],
            max_exp_avg_sqs=[],
            state_steps=[parameter.step for parameter in parameters],
            lr=settings.lr,
            beta1=settings.beta1,
            beta2=settings.beta2,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        for parameter in parameters:
            if parameter.copy is not None:
                parameter.copy.copy_(parameter.master)
