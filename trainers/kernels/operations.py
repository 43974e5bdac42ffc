"""The operations, and what each promises. Each hands its work to the backend that is selected for its shapes."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainers.kernels import probes
from trainers.kernels.arguments import (
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    BlockTables,
    Convolution,
    ConvolutionWindows,
    LayerCache,
    ScanInputs,
    ScanSpec,
    StateCache,
    StateSlots,
    TreeMask,
)
from trainers.kernels.dispatch import select_backend
from trainers.kernels.portable import PortableBackend, dense_attention


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension in fp32, and scale it by `weight`, which has the same dtype as `hidden`."""
    backend = select_backend(probes.rms_norm, hidden, hidden.shape[-1])
    return backend.rms_norm(hidden, weight, eps)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up, for tensors of one shape and dtype."""
    backend = select_backend(probes.gated_silu, gate)
    return backend.gated_silu(gate, up)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head's two halves, as Llama does. `states` is [tokens, heads, width], and the angles [tokens, width].

    All have one dtype. The angles get no gradient.
    """
    _, heads, width = states.shape
    backend = select_backend(probes.rotate, states, heads, width)
    return backend.rotate(states, cos, sin)


def pack_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
    """Attend over a prefix tree, with scores in fp32.

    All tensors are [tokens, heads, width]. Keys and values may have fewer heads, and values another width.
    """
    key, value = _in_dtype_of(query, key, value)
    backend = select_backend(probes.pack_attention, query, probes.AttentionShape.of(query, value, spec))
    return backend.pack_attention(query, key, value, spec, mask)


def attend_densely(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, allowed: Tensor) -> Tensor:
    """Attend as `pack_attention` does, under a mask of [queries, keys]. It has no native kernel."""
    key, value = _in_dtype_of(query, key, value)
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    return dense_attention.attend(query, key, value, allowed, spec).squeeze(0).transpose(0, 1)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
) -> Tensor:
    """Store each row's newest key and value in the cache, and attend over all of that row's, with scores in fp32.

    The tensors are [rows, heads, width], and the cache has the query's dtype. The block that a row writes to must be
    its own. There is no gradient.
    """
    key, value = _in_dtype_of(query, key, value)
    backend = select_backend(probes.decode_attention, query, probes.AttentionShape.of(query, value, spec))
    return backend.decode_attention(query, key, value, spec, cache, tables)


def convolve(inputs: Tensor, convolution: Convolution, windows: ConvolutionWindows) -> Tensor:
    """Convolve [inputs, channels] in fp32, and return [outputs, channels]."""
    backend = select_backend(probes.convolve, inputs, probes.ConvolutionShape.of(convolution))
    return backend.convolve(inputs, convolution, windows)


def convolve_step(inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots) -> Tensor:
    """Convolve each row's newest token, [rows, channels], with those in its slot, and store it. It has no gradient."""
    backend = select_backend(probes.convolve_step, inputs, probes.ConvolutionShape.of(convolution))
    return backend.convolve_step(inputs, convolution, cache, slots)


def scan(inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run a recurrence over inputs of [sequences, tokens, ...], each from its `state`.

    Returns the outputs, shaped like the values, and the last states. A token with no step and no decay is padding.
    """
    backend = select_backend(probes.scan, inputs.value, probes.ScanShape.of(inputs, spec))
    return backend.scan(inputs, spec, state)


def scan_step(inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
    """Move each row's state on by one token, with inputs of [rows, ...], and return the outputs. It has no gradient."""
    backend = select_backend(probes.scan_step, inputs.value, probes.ScanShape.of(inputs, spec))
    return backend.scan_step(inputs, spec, cache, slots)


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each of some few rows by the matrix of its group. There is no gradient.

    `rows` is [rows, width], sorted by group. `matrices` is [groups, width, outputs], and either it or its transpose is
    contiguous. `ends` is [groups] in int32, and says where each group's rows end.
    """
    _, width, outputs = matrices.shape
    backend = select_backend(probes.grouped_product, matrices, width, outputs, matrices.is_contiguous())
    return backend.grouped_product(rows.to(matrices.dtype), matrices, ends)


def few_row_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a linear layer for decoding. It reads these tensors where they are, and has no gradient."""
    outputs, width = weight.shape
    has_bias = bias is not None
    backend = select_backend(probes.linear, weight, outputs, width, has_bias)
    return backend.linear(weight, bias)


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    """Draw a token for each sample from its row of the fp32 `logits`, which are [rows, vocabulary].

    `rows` is [samples], and names each sample's row. `uniforms` is [samples, 2], and has its two random numbers.

    Returns the tokens, and their log-probs at the temperature, before top-k and top-p. A temperature of 0 takes the
    likeliest token, and gives its log-prob at 1. Logits that are not finite give a valid token and a log-prob of NaN.
    """
    is_greedy = temperature == 0
    floors = None if is_greedy else _logit_floors(logits, temperature, top_k, top_p)
    has_floors = floors is not None
    backend = select_backend(probes.draw, logits, logits.shape[1], is_greedy, has_floors)
    return backend.draw(logits, rows, uniforms, temperature, floors)


def adamw(parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
    """Take a step on the gradients times `settings.grad_factor`, and refresh the copies. It uses the gradients up."""
    by_backend: dict[PortableBackend, list[AdamTensors]] = defaultdict(list)
    for parameter in parameters:
        model_weight = parameter.master if parameter.copy is None else parameter.copy
        by_backend[select_backend(probes.adamw, model_weight)].append(parameter)
    for backend, group in by_backend.items():
        backend.adamw(group, settings)


def _in_dtype_of(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Cast the rare key or value that a family leaves in another precision."""
    if key.dtype == value.dtype == query.dtype:
        return key, value
    return key.to(query.dtype), value.to(query.dtype)


def _logit_floors(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor | None:
    """Return each row's lowest logit that may be drawn: of its top k, the fewest that hold `top_p` of their mass."""
    if top_k is None and top_p == 1:
        return None
    vocabulary = logits.shape[1]
    top = logits.topk(min(top_k or vocabulary, vocabulary)).values
    if top_p == 1:
        return top[:, -1]
    cdf = (top / temperature).softmax(-1).cumsum(-1)
    last_kept = torch.searchsorted(cdf, top_p * cdf[:, -1:]).clamp(max=top.shape[1] - 1)
    return top.gather(1, last_kept)[:, 0]
