"""What the native backends share: autograd around their kernels, and contiguous tensors for them to read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainers.kernels.arguments import AdamSettings, AdamTensors, AttentionSpec, TreeMask
from trainers.kernels.portable import PortableBackend


class Unsupported(Exception):
    """A backend has no kernel for these shapes, or for this machine. The message says why."""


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
    def for_step(cls, settings: AdamSettings, step: float) -> "AdamFactors":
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
    """A backend with kernels of its own.

    A subclass writes the abstract methods, which get contiguous tensors. It overrides the operations that have no
    gradient directly.
    """

    def gated_silu(self, gate: Tensor, up: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _GatedSilu.apply(self, gate, up)
        return self.gate_forward(contiguous(gate), contiguous(up))

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _Rotation.apply(self, states, cos, sin)
        return self.rotation(contiguous(states), contiguous(cos), contiguous(sin), is_backward=False)

    def pack_attention(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
        return _Attention.apply(self, query, key, value, spec.sinks, spec, mask)

    def adamw(self, parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
        native = []
        others = []  # such as a user's channels-last weights
        for parameter in parameters:
            if _is_contiguous_fp32(parameter):
                native.append(parameter)
            else:
                others.append(parameter)
        if others:
            super().adamw(others, settings)
        if native:
            steps = [parameter.step for parameter in native]
            torch._foreach_add_(steps, 1)
            host_steps = torch.stack(steps).tolist()  # in one wait for the device
            for parameter, step in zip(native, host_steps, strict=True):
                self.adamw_step(parameter, AdamFactors.for_step(settings, step))

    @abstractmethod
    def gate_forward(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return silu(gate) * up."""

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
        logsumexp: Tensor,
        spec: AttentionSpec,
        mask: TreeMask,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `query`, `key` and `value`. `output` and `logsumexp` are the forward pass's."""

    @abstractmethod
    def adamw_step(self, tensors: AdamTensors, factors: AdamFactors) -> None:
        """Update one parameter, its moments and its copy."""


def contiguous(tensor: Tensor) -> Tensor:
    """Return a tensor whose numbers lie in order at its address. The pending result of a collective has no address."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        tensor = tensor.clone()
    return tensor.contiguous()


def fp32_sinks(spec: AttentionSpec) -> Tensor | None:
    """Return the sinks as every attention kernel reads them."""
    return None if spec.sinks is None else contiguous(spec.sinks.float())


def _is_contiguous_fp32(parameter: AdamTensors) -> bool:
    """Return whether all its tensors are contiguous, and all but the copy in fp32."""
    if parameter.copy is not None and not parameter.copy.is_contiguous():
        return False
    tensors = [parameter.master, parameter.grad, parameter.exp_avg, parameter.exp_avg_sq]
    return all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)


class _GatedSilu(torch.autograd.Function):
    """Joins a backend's `gate_forward` and `gate_backward`."""

    @staticmethod
    def forward(ctx: Any, backend: NativeBackend, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = contiguous(gate), contiguous(up)
        ctx.backend = backend
        ctx.save_for_backward(gate, up)
        return backend.gate_forward(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gate_grad, up_grad = ctx.backend.gate_backward(contiguous(grad), gate, up)
        return None, gate_grad, up_grad


class _Rotation(torch.autograd.Function):
    """Runs a backend's `rotation` both ways."""

    @staticmethod
    def forward(ctx: Any, backend: NativeBackend, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = contiguous(cos), contiguous(sin)
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return backend.rotation(contiguous(states), cos, sin, is_backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        states_grad = ctx.backend.rotation(contiguous(grad), cos, sin, is_backward=True)
        return None, states_grad, None, None


class _Attention(torch.autograd.Function):
    """Joins a backend's two attention kernels. The sinks come apart from `spec`, so that autograd sees them."""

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
        query, key, value = contiguous(query), contiguous(key), contiguous(value)
        output, logsumexp = backend.attention_forward(query, key, value, spec, mask)
        ctx.backend = backend
        ctx.spec = spec
        ctx.mask = mask
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        query_grad, key_grad, value_grad = ctx.backend.attention_backward(
            contiguous(grad), query, key, value, output, logsumexp, ctx.spec, ctx.mask
        )
        sinks_grad = None
        if ctx.needs_input_grad[4]:  # A sink is a key whose value is zero.
            sink_weights = (sinks.float() - logsumexp).exp()  # [tokens, heads]
            delta = (grad.float() * output.float()).sum(-1)  # [tokens, heads]
            sinks_grad = -(sink_weights * delta).sum(0)
        return None, query_grad, key_grad, value_grad, sinks_grad, None, None
