"""The operations in C with OpenMP, for CPUs. Each method allocates the results, and hands the tensors to one kernel."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainers.kernels.arguments import AdamTensors, AttentionSpec, BlockTables, LayerCache, LogitRule, TreeMask
from trainers.kernels.c import build
from trainers.kernels.native import AdamFactors, NativeBackend, Unsupported, dense

WIDEST_HEAD = 512  # Attention keeps its tiles on a thread's stack.
MOST_ROWS = 96  # With more, the inputs leave the core's cache, and torch's product is the faster.
NORM_PARTS = 32  # The weight's gradient is summed in this many parts, however many threads there are.


@functools.cache
def load_backend(dtype: torch.dtype) -> "CBackend":
    return CBackend(build.load(dtype))


class CBackend(NativeBackend):
    """The form for tensors of one dtype."""

    name = "c"

    def __init__(self, kernels: Mapping[str, Callable[..., None]]) -> None:
        self._kernels = kernels

    def launch(self, kernel: str, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        """Every kernel takes the number of threads, then the addresses of dense tensors, and then numbers."""
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        self._kernels[kernel](torch.get_num_threads(), *addresses, *numbers)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.is_grad_enabled():
            return _Norm.apply(self, hidden, weight, eps)
        return self.norm_forward(dense(hidden), dense(weight), eps)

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
        gate_grad, up_grad = torch.empty_like(gate), torch.empty_like(up)
        self.launch("gate_backward", (gate_grad, up_grad, grad, gate, up), gate.numel())
        return gate_grad, up_grad

    def rotation(self, states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
        output = torch.empty_like(states)
        self.launch("rotation", (output, states, cos, sin), *states.shape, is_backward)
        return output

    def attention_forward(
        self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec, mask: TreeMask
    ) -> tuple[Tensor, Tensor]:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        tensors = (output, totals, query, key, value, _sinks(layer), mask.bounds(layer.window))
        self.launch("attention_forward", tensors, *_attention_numbers(query, value, layer))
        return output, totals

    def attention_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        totals: Tensor,
        layer: AttentionSpec,
        mask: TreeMask,
    ) -> tuple[Tensor, Tensor, Tensor]:
        threads = torch.get_num_threads()
        # Each part has a copy of the gradients. Two for each thread even out the work well enough.
        parts = math.ceil(2 * threads / key.shape[1]) if threads > 1 else 1
        query_grad = torch.empty_like(query)
        key_grads = key.new_zeros(parts, *key.shape, dtype=torch.float32)
        value_grads = value.new_zeros(parts, *value.shape, dtype=torch.float32)
        inputs = (grad, query, key, value, output, totals, mask.bounds(layer.window))
        numbers = _attention_numbers(query, value, layer)
        self.launch("attention_backward", (query_grad, key_grads, value_grads, *inputs), parts, *numbers)
        return query_grad, key_grads.sum(0), value_grads.sum(0)

    def decode_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec, cache: LayerCache, tables: BlockTables
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        states = (dense(query), dense(key), dense(value))
        tensors = (output, *states, _sinks(layer), cache.addresses, dense(tables.blocks), dense(tables.positions))
        window = (layer.window.sliding or 0, layer.window.chunk or 0)
        numbers = _attention_numbers(query, value, layer)
        self.launch("decode_attention", tensors, tables.blocks.shape[1], *window, *numbers)
        return output

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        torchs = super().linear(weight, bias)
        outputs, width = weight.shape
        dtype = weight.dtype
        is_plain = all(one is None or (one.is_contiguous() and one.dtype == dtype) for one in (weight, bias))
        if "linear" not in self._kernels or width % 2 or not is_plain:
            return torchs

        def layer(inputs: Tensor) -> Tensor:
            *leading, given = inputs.shape
            rows = math.prod(leading)
            if not 0 < rows <= MOST_ROWS or given != width or inputs.dtype != dtype:
                return torchs(inputs)
            output = torch.empty(*leading, outputs, dtype=dtype)
            self.launch("linear", (output, dense(inputs), weight, bias), rows, width, outputs)
            return output

        return layer

    def softmax_statistics(self, raw: Tensor, rule: LogitRule) -> Tensor:
        statistics = raw.new_empty(2, len(raw), dtype=torch.float32)
        self.launch("softmax_statistics", (statistics, dense(raw)), *raw.shape, *_rule_numbers(rule))
        return statistics

    def softmax_gradient_(self, raw: Tensor, rule: LogitRule, terms: Tensor) -> Tensor:
        self.launch("softmax_gradient", (raw, dense(terms)), *raw.shape, *_rule_numbers(rule))
        return raw

    def draw(
        self, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        tokens, log_probs = rows.new_empty(len(rows)), logits.new_empty(len(rows))
        inputs = (dense(logits), dense(rows), dense(uniforms), None if floors is None else dense(floors))
        self.launch("draw", (tokens, log_probs, *inputs), len(rows), *logits.shape, temperature)
        return tokens, log_probs

    def adamw_step(self, tensors: AdamTensors, factors: AdamFactors) -> None:
        master, grad, exp_avg, exp_avg_sq, _, copy = tensors
        self.launch("adamw", (master, grad, exp_avg, exp_avg_sq, copy), master.numel(), *factors)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: CBackend, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        hidden = dense(hidden)
        ctx.backend, ctx.eps = backend, eps
        ctx.save_for_backward(hidden, weight)
        return backend.norm_forward(hidden, dense(weight), eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        return None, *ctx.backend.norm_backward(dense(grad), hidden, dense(weight), ctx.eps), None


def _attention_numbers(query: Tensor, value: Tensor, layer: AttentionSpec) -> tuple[float, ...]:
    """Return what every attention kernel's arguments end with."""
    tokens, heads, width = query.shape
    _, kv_heads, value_width = value.shape
    if max(width, value_width) > WIDEST_HEAD:
        raise Unsupported(f"its heads are wider than {WIDEST_HEAD}")
    return tokens, heads, kv_heads, width, value_width, layer.scale, layer.softcap or 0.0


def _sinks(layer: AttentionSpec) -> Tensor | None:
    return None if layer.sinks is None else dense(layer.sinks.float())


def _rule_numbers(rule: LogitRule) -> tuple[float, float, float]:
    return rule.scale, rule.softcap or 0.0, rule.temperature
