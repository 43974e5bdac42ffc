"""The operations in C with OpenMP, for CPUs. Each method allocates the results, and hands the tensors to one kernel."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainers.kernels.arguments import (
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
from trainers.kernels.c import build, recurrence, tape
from trainers.kernels.native import AdamFactors, NativeBackend, Unsupported, contiguous, fp32_sinks

MAX_HEAD_WIDTH = 512  # Attention and the scan keep their tiles on a thread's stack.
MAX_LINEAR_ROWS = 96  # With more, the inputs leave the core's cache, and torch's product is the faster.
NORM_PARTS = 32  # The weight's gradient is summed in this many parts, however many threads there are.


@functools.cache
def load_backend(dtype: torch.dtype) -> "CBackend":
    """Return the backend for a dtype. Its library is built if the cache does not have it."""
    return CBackend(build.load(dtype))


class CBackend(NativeBackend):
    """The backend for tensors of one dtype."""

    name = "c"

    def __init__(self, kernels: Mapping[str, Callable[..., None]]) -> None:
        self._kernels = kernels

    def launch(self, kernel: str, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        """Call a kernel. Each takes the number of threads, the addresses of contiguous tensors, and then numbers."""
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        threads = torch.get_num_threads()
        self._kernels[kernel](threads, *addresses, *numbers)
        recording = tape.active.get()
        if recording:
            recording.add_launch(self._kernels[kernel], threads, *tensors, *numbers)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.is_grad_enabled():
            return _Norm.apply(self, hidden, weight, eps)
        return self.norm_forward(contiguous(hidden), contiguous(weight), eps)

    def norm_forward(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        output = torch.empty_like(hidden)
        width = hidden.shape[-1]
        self.launch("norm_forward", (output, hidden, weight), hidden.numel() // width, width, eps)
        return output

    def norm_backward(self, grad: Tensor, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        width = hidden.shape[-1]
        hidden_grad = torch.empty_like(hidden)
        weight_grads = hidden.new_zeros(NORM_PARTS, width, dtype=torch.float32)
        tensors = (hidden_grad, weight_grads, grad, hidden, weight)
        self.launch("norm_backward", tensors, hidden.numel() // width, width, NORM_PARTS, eps)
        return hidden_grad, weight_grads.sum(0)

    def gate_forward(self, gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        self.launch("gate_forward", (output, gate, up), gate.numel())
        return output

    def gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        gate_grad = torch.empty_like(gate)
        up_grad = torch.empty_like(up)
        self.launch("gate_backward", (gate_grad, up_grad, grad, gate, up), gate.numel())
        return gate_grad, up_grad

    def rotation(self, states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
        output = torch.empty_like(states)
        self.launch("rotation", (output, states, cos, sin), *states.shape, is_backward)
        return output

    def attention_forward(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask
    ) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = query.shape
        output = query.new_empty(tokens, heads, value.shape[2])
        logsumexp = query.new_empty(tokens, heads, dtype=torch.float32)
        tensors = (output, logsumexp, query, key, value, fp32_sinks(spec), mask.bounds(spec.window))
        self.launch("attention_forward", tensors, *_attention_numbers(query, value, spec))
        return output, logsumexp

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
        threads = torch.get_num_threads()
        # Each part has a copy of the gradients. Two for each thread even out the work well enough.
        parts = math.ceil(2 * threads / key.shape[1]) if threads > 1 else 1
        query_grad = torch.empty_like(query)
        key_grads = key.new_zeros(parts, *key.shape, dtype=torch.float32)
        value_grads = value.new_zeros(parts, *value.shape, dtype=torch.float32)
        results = (query_grad, key_grads, value_grads)
        inputs = (grad, query, key, value, output, logsumexp, mask.bounds(spec.window))
        self.launch("attention_backward", results + inputs, parts, *_attention_numbers(query, value, spec))
        return query_grad, key_grads.sum(0), value_grads.sum(0)

    def decode_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
    ) -> Tensor:
        rows, heads, _ = query.shape
        output = query.new_empty(rows, heads, value.shape[2])
        tensors = (
            output,
            contiguous(query),
            contiguous(key),
            contiguous(value),
            fp32_sinks(spec),
            cache.addresses,
            contiguous(tables.blocks),
            contiguous(tables.positions),
        )
        table_width = tables.blocks.shape[1]
        sliding = spec.window.sliding or 0
        chunk = spec.window.chunk or 0
        self.launch("decode_attention", tensors, table_width, sliding, chunk, *_attention_numbers(query, value, spec))
        return output

    def convolve(self, inputs: Tensor, convolution: Convolution, windows: ConvolutionWindows) -> Tensor:
        return recurrence.Convolve.apply(self.launch, windows, inputs, *convolution)

    def convolve_step(self, inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.convolve_step(self.launch, inputs, convolution, cache, slots)

    def scan(self, inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
        _check_head_width(*state.shape[2:])
        output, last_state = recurrence.Scan.apply(self.launch, spec.is_delta, state, *inputs)
        return output.to(inputs.value.dtype), last_state

    def scan_step(self, inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.scan_step(self.launch, inputs, spec, cache, slots)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return a layer that uses the kernel for few rows, and torch's product for whatever else comes."""
        torch_linear = super().linear(weight, bias)
        outputs, width = weight.shape
        dtype = weight.dtype
        is_bias_readable = bias is None or (bias.is_contiguous() and bias.dtype == dtype)
        if "linear" not in self._kernels or width % 2 or not weight.is_contiguous() or not is_bias_readable:
            return torch_linear

        def few_row_linear(inputs: Tensor) -> Tensor:
            *leading, input_width = inputs.shape
            rows = math.prod(leading)
            if not 0 < rows <= MAX_LINEAR_ROWS or input_width != width or inputs.dtype != dtype:
                return torch_linear(inputs)
            output = torch.empty(*leading, outputs, dtype=dtype)
            self.launch("linear", (output, contiguous(inputs), weight, bias), rows, width, outputs)
            return output

        return few_row_linear

    def softmax_statistics(self, raw: Tensor, transform: LogitTransform) -> Tensor:
        statistics = raw.new_empty(2, len(raw), dtype=torch.float32)
        self.launch("softmax_statistics", (statistics, contiguous(raw)), *raw.shape, *_transform_numbers(transform))
        return statistics

    def softmax_gradient_(self, raw: Tensor, transform: LogitTransform, terms: Tensor) -> Tensor:
        self.launch("softmax_gradient", (raw, contiguous(terms)), *raw.shape, *_transform_numbers(transform))
        return raw

    def draw(
        self, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        samples = len(rows)
        tokens = rows.new_empty(samples)
        log_probs = logits.new_empty(samples)
        if floors is not None:
            floors = contiguous(floors)
        tensors = (tokens, log_probs, contiguous(logits), contiguous(rows), contiguous(uniforms), floors)
        self.launch("draw", tensors, samples, *logits.shape, temperature)
        return tokens, log_probs

    def adamw_step(self, tensors: AdamTensors, factors: AdamFactors) -> None:
        master, grad, exp_avg, exp_avg_sq, _, copy = tensors
        self.launch("adamw", (master, grad, exp_avg, exp_avg_sq, copy), master.numel(), *factors)


class _Norm(torch.autograd.Function):
    """Joins the backend's `norm_forward` and `norm_backward`."""

    @staticmethod
    def forward(ctx: Any, backend: CBackend, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        hidden = contiguous(hidden)
        ctx.backend = backend
        ctx.eps = eps
        ctx.save_for_backward(hidden, weight)
        return backend.norm_forward(hidden, contiguous(weight), eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        hidden_grad, weight_grad = ctx.backend.norm_backward(contiguous(grad), hidden, contiguous(weight), ctx.eps)
        return None, hidden_grad, weight_grad, None


def _attention_numbers(query: Tensor, value: Tensor, spec: AttentionSpec) -> tuple[float, ...]:
    """Return what every attention kernel's arguments end with."""
    tokens, heads, width = query.shape
    _, kv_heads, value_width = value.shape
    _check_head_width(width, value_width)
    return tokens, heads, kv_heads, width, value_width, spec.scale, spec.softcap or 0.0


def _check_head_width(*widths: int) -> None:
    if max(widths) > MAX_HEAD_WIDTH:
        raise Unsupported(f"its heads are wider than {MAX_HEAD_WIDTH}")


def _transform_numbers(transform: LogitTransform) -> tuple[float, float, float]:
    return transform.scale, transform.softcap or 0.0, transform.temperature
