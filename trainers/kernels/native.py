"""What the native forms share: autograd around their kernels, and dense tensors for them to read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainers.kernels.arguments import AdamSettings, AdamTensors, AttentionSpec, TreeMask
from trainers.kernels.portable import PortableBackend


class Unsupported(Exception):
    """A form has no kernel for these shapes, or for this machine. The message says why."""


class AdamFactors(NamedTuple):
    """A step of AdamW, as a kernel takes it.

    g = grad * grad_factor
    exp_avg += (g - exp_avg) * rate1
    exp_avg_sq += (g * g - exp_avg_sq) * rate2
    master = master * decay - step_size * exp_avg / (sqrt(exp_avg_sq) * correction + eps)
    """

    grad_factor: float
    rate1: float
    rate2: float
    decay: float
    step_size: float
    correction: float
    eps: float

    @classmethod
    def of(cls, settings: AdamSettings, step: float) -> "AdamFactors":
        return cls(
            grad_factor=settings.grad_factor,
            rate1=1 - settings.beta1,
            rate2=1 - settings.beta2,
            decay=1 - settings.lr * settings.weight_decay,
            step_size=settings.lr / (1 - settings.beta1**step),
            correction=(1 - settings.beta2**step) ** -0.5,
            eps=settings.eps,
        )


class NativeBackend(PortableBackend, ABC):
    """A subclass writes the abstract methods, which get dense tensors, and overrides those that have no gradient."""

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Gate.apply(self, gate, up)
        return self.gate_forward(dense(gate), dense(up))

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Rotation.apply(self, states, cos, sin)
        return self.rotation(dense(states), dense(cos), dense(sin), is_backward=False)

    def pack_attention(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
        return _Attention.apply(self, query, key, value, spec.sinks, spec, mask)

    def adamw(self, parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
        flat = [one for one in parameters if _is_flat(one)]
        if others := [one for one in parameters if not _is_flat(one)]:  # such as a user's channels-last weights
            super().adamw(others, settings)
        if flat:
            steps = [one.step for one in flat]
            torch._foreach_add_(steps, 1)
            for one, step in zip(flat, torch.stack(steps).tolist(), strict=True):
                self.adamw_step(one, AdamFactors.of(settings, step))

    @abstractmethod
    def gate_forward(self, gate: Tensor, up: Tensor) -> Tensor: ...

    @abstractmethod
    def gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `gate` and `up`."""

    @abstractmethod
    def rotation(self, states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
        """Apply the rotation, or in the backward pass its transpose."""

    @abstractmethod
    def attention_forward(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and [tokens, heads] in fp32: the log-sum-exp of each query's scores and its sink."""

    @abstractmethod
    def attention_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        totals: Tensor,
        spec: AttentionSpec,
        mask: TreeMask,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `query`, `key` and `value`. `output` and `totals` are the forward pass's."""

    @abstractmethod
    def adamw_step(self, tensors: AdamTensors, factors: AdamFactors) -> None:
        """Update one parameter, its moments and its copy."""


def dense(tensor: Tensor) -> Tensor:
    """Return a tensor whose numbers lie in order at its address. The pending result of a collective has no address."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        tensor = tensor.clone()
    return tensor.contiguous()


def _is_flat(one: AdamTensors) -> bool:
    exact = [one.master, one.grad, one.exp_avg, one.exp_avg_sq]
    if one.copy is not None and not one.copy.is_contiguous():
        return False
    return all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in exact)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: NativeBackend, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = dense(gate), dense(up)
        ctx.backend = backend
        ctx.save_for_backward(gate, up)
        return backend.gate_forward(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.backend.gate_backward(dense(grad), *ctx.saved_tensors)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: NativeBackend, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = dense(cos), dense(sin)
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return backend.rotation(dense(states), cos, sin, is_backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.backend.rotation(dense(grad), *ctx.saved_tensors, is_backward=True), None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: NativeBackend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spec: AttentionSpec,
        mask: TreeMask,
    ) -> Tensor:
        query, key, value = dense(query), dense(key), dense(value)
        output, totals = backend.attention_forward(query, key, value, spec, mask)
        ctx.backend, ctx.spec, ctx.mask = backend, spec, mask
        ctx.save_for_backward(query, key, value, output, totals, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, totals, sinks = ctx.saved_tensors
        grads = ctx.backend.attention_backward(dense(grad), query, key, value, output, totals, ctx.spec, ctx.mask)
        sinks_grad = None
        if ctx.needs_input_grad[4]:  # A sink is a key whose value is zero.
            weights = (sinks.float() - totals).exp()
            sinks_grad = -(weights * (grad.float() * output.float()).sum(-1)).sum(0)
        return None, *grads, sinks_grad, None, None
