"""Each operation on random inputs of a given shape, so that a native backend can be compared with the portable one.

A probe takes a backend, a source of inputs, and the shape. It returns all that the operation gives, gradients too. The
counts of tokens are small and divide into no tile evenly, and the other sizes are the run's own.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers.data.tree import Tree
from trainers.kernels.arguments import (
    BLOCK,
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    AttentionWindow,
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
from trainers.kernels.portable import PortableBackend

Probe = Callable[..., list[Tensor]]

TOKENS = 19
MAX_WINDOW = 45  # A real window is longer than a probe's sequences, and would hide nothing.
MAX_OUTPUTS = 1024  # A wider linear layer is cut to this plus its remainder, which tests the same ragged last tile.


class Inputs:
    """Seeded tensors whose numbers `rounded_to` can hold, so that backends in two precisions get the same ones."""

    def __init__(self, rounded_to: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._rounded_to = rounded_to
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        numbers = torch.randn(shape, generator=self._generator) * std
        return numbers.to(self._rounded_to).to(self.device, self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        """Return numbers between 0 and 1, always in fp32."""
        return torch.rand(shape, generator=self._generator).to(self.device)

    def with_gradients(self, output: Tensor, *inputs: Tensor) -> list[Tensor]:
        """Return the output, and the gradients that a random one of the output gives the inputs."""
        return [output, *torch.autograd.grad(output, inputs, self.normal(*output.shape))]


class AttentionShape(NamedTuple):
    """All that an attention kernel may depend on, but for the number of tokens."""

    heads: int
    kv_heads: int
    width: int
    value_width: int
    window: AttentionWindow
    softcap: float | None
    has_sinks: bool

    @classmethod
    def of(cls, query: Tensor, value: Tensor, spec: AttentionSpec) -> "AttentionShape":
        _, heads, width = query.shape
        _, kv_heads, value_width = value.shape
        return cls(heads, kv_heads, width, value_width, spec.window, spec.softcap, spec.sinks is not None)

    def states(self, inputs: Inputs, tokens: int) -> list[Tensor]:
        """Return a query, a key and a value."""
        sizes = [(self.heads, self.width), (self.kv_heads, self.width), (self.kv_heads, self.value_width)]
        return [inputs.normal(tokens, *size) for size in sizes]

    def spec(self, inputs: Inputs) -> AttentionSpec:
        """Return the spec of a layer of this shape, with a short window and random sinks."""
        sliding, chunk = (min(length, MAX_WINDOW) if length else None for length in self.window)
        window = AttentionWindow(sliding, chunk)
        sinks = inputs.normal(self.heads) if self.has_sinks else None
        return AttentionSpec(2 * self.width**-0.5, window, self.softcap, sinks)


class ConvolutionShape(NamedTuple):
    channels: int
    taps: int
    has_bias: bool
    has_silu: bool

    @classmethod
    def of(cls, convolution: Convolution) -> "ConvolutionShape":
        channels, taps = convolution.weight.shape
        return cls(channels, taps, convolution.bias is not None, convolution.has_silu)

    def convolution(self, inputs: Inputs) -> Convolution:
        bias = inputs.normal(self.channels) if self.has_bias else None
        return Convolution(inputs.normal(self.channels, self.taps), bias, self.has_silu)


class ScanShape(NamedTuple):
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    is_delta: bool

    @classmethod
    def of(cls, inputs: ScanInputs, spec: ScanSpec) -> "ScanShape":
        *_, key_heads, key_width = inputs.key.shape
        *_, heads, value_width = inputs.value.shape
        return cls(heads, key_heads, key_width, value_width, spec.is_delta)

    def tokens(self, inputs: Inputs, *leading: int) -> tuple[ScanInputs, ScanSpec, list[Tensor]]:
        """Return inputs and their spec, and the leaves that they come from. Keys have a norm of about 1."""
        query, key = (inputs.normal(*leading, self.key_heads, self.key_width, std=self.key_width**-0.5) for _ in "qk")
        value = inputs.normal(*leading, self.heads, self.value_width)
        step = inputs.uniform(*leading, self.heads) / 2
        rates = -inputs.uniform(self.heads) / 8
        leaves = [leaf.requires_grad_() for leaf in (query, key, value, step, rates)]
        spec = ScanSpec(self.is_delta, None if self.is_delta else rates)
        return ScanInputs(query, key, value, step, rates * step), spec, leaves

    def states(self, inputs: Inputs, count: int) -> Tensor:
        return inputs.uniform(count, self.heads, self.key_width, self.value_width) - 0.5


def rms_norm(backend: PortableBackend, inputs: Inputs, width: int) -> list[Tensor]:
    hidden = inputs.normal(1, TOKENS, width).requires_grad_()
    weight = inputs.normal(width).requires_grad_()
    return inputs.with_gradients(backend.rms_norm(hidden, weight, 0.01), hidden, weight)


def gated_silu(backend: PortableBackend, inputs: Inputs) -> list[Tensor]:
    gate = inputs.normal(TOKENS, 1021, std=3).requires_grad_()
    up = inputs.normal(TOKENS, 1021).requires_grad_()
    return inputs.with_gradients(backend.gated_silu(gate, up), gate, up)


def rotate(backend: PortableBackend, inputs: Inputs, heads: int, width: int) -> list[Tensor]:
    states = inputs.normal(TOKENS, heads, width).requires_grad_()
    cos, sin = inputs.normal(2, TOKENS, width)
    return inputs.with_gradients(backend.rotate(states, cos.clone(), sin.clone()), states)


def pack_attention(backend: PortableBackend, inputs: Inputs, shape: AttentionShape) -> list[Tensor]:
    # A prompt with three responses, and a sequence that shares nothing.
    group = [np.append(np.zeros(50), np.full(length, length)) for length in (1, 20, 90)]
    branched = Tree.of([*group, np.ones(9)])
    chain = Tree.of([np.zeros(TOKENS)])  # A backend may have another kernel for a single sequence.
    results = []
    for tree in (branched, chain):
        spec = shape.spec(inputs)
        query, key, value = shape.states(inputs, len(tree.tokens))
        trained = [tensor for tensor in (query, key, value, spec.sinks) if tensor is not None]
        for tensor in trained:
            tensor.requires_grad_()
        output = backend.pack_attention(query, key, value, spec, TreeMask(tree, inputs.device))
        results += inputs.with_gradients(output, *trained)
    return results


def decode_attention(backend: PortableBackend, inputs: Inputs, shape: AttentionShape) -> list[Tensor]:
    # The last two rows share a prompt, and no row's blocks are in order.
    tables = [[3], [7], [9, 1], [4, 2, 8], [4, 2, 14, 13, 12, 11, 10, 6, 5, 15]]
    positions = [0, BLOCK - 1, BLOCK, 2 * BLOCK + 7, 9 * BLOCK + 20]
    longest = len(tables[-1])
    padded = [table + [0] * (longest - len(table)) for table in tables]
    block_tables = BlockTables(
        blocks=torch.tensor(padded, device=inputs.device), positions=torch.tensor(positions, device=inputs.device)
    )
    query, key, value = shape.states(inputs, len(tables))
    addresses = torch.zeros(2, dtype=torch.int64, device=inputs.device)
    cache = LayerCache.allocate(16, key, value, addresses)
    for store in (cache.keys, cache.values):
        store.copy_(inputs.normal(*store.shape))
    output = backend.decode_attention(query, key, value, shape.spec(inputs), cache, block_tables)
    return [output, cache.keys, cache.values]


def convolve(backend: PortableBackend, inputs: Inputs, shape: ConvolutionShape) -> list[Tensor]:
    earlier = shape.taps - 1
    tokens = inputs.normal(earlier + TOKENS, shape.channels)
    convolution = shape.convolution(inputs)
    trained = [tensor.requires_grad_() for tensor in (tokens, *convolution[:2]) if tensor is not None]
    # The first sequence has 14 tokens, and the second forks from it after 10.
    first, second = torch.arange(len(tokens)).tensor_split([earlier + 14])
    sources = torch.cat([first, first[10 : 10 + earlier], second])
    places = torch.cat([first[:14], second])
    windows = ConvolutionWindows(sources.to(inputs.device), places.to(inputs.device))
    return inputs.with_gradients(backend.convolve(tokens, convolution, windows), *trained)


def convolve_step(backend: PortableBackend, inputs: Inputs, shape: ConvolutionShape) -> list[Tensor]:
    cache, slots = _state_cache(inputs.normal(5, shape.taps - 1, shape.channels))
    output = backend.convolve_step(inputs.normal(3, shape.channels), shape.convolution(inputs), cache, slots)
    return [output, cache.states]


def scan(backend: PortableBackend, inputs: Inputs, shape: ScanShape) -> list[Tensor]:
    tokens, spec, leaves = shape.tokens(inputs, 2, 64 + TOKENS)
    first_state = shape.states(inputs, 2).requires_grad_()
    output, last_state = backend.scan(tokens, spec, first_state)
    both = torch.cat([output.flatten(), last_state.flatten().to(output.dtype)])
    # A kernel may multiply in the model's precision, so its fp32 results are held to that.
    return [result.to(inputs.dtype) for result in inputs.with_gradients(both, *leaves, first_state)]


def scan_step(backend: PortableBackend, inputs: Inputs, shape: ScanShape) -> list[Tensor]:
    tokens, spec, _ = shape.tokens(inputs, 3)
    cache, slots = _state_cache(shape.states(inputs, 5))
    with torch.no_grad():
        return [backend.scan_step(tokens, spec, cache, slots), cache.states]


def _state_cache(states: Tensor) -> tuple[StateCache, StateSlots]:
    """Return a cache of these five states, and three rows, of which the last leaves its own slot as it is."""
    cache = StateCache.allocate(len(states), states[0], states.new_zeros(1, dtype=torch.int64))
    cache.states.copy_(states)
    read, write = torch.tensor([[4, 1, 3], [4, 1, 0]], device=states.device)
    return cache, StateSlots(read, write)


def grouped_product(backend: PortableBackend, inputs: Inputs, width: int, outputs: int, is_plain: bool) -> list[Tensor]:
    sizes = (width, outputs) if is_plain else (outputs, width)
    matrices = inputs.normal(3, *sizes, std=width**-0.5)
    ends = torch.tensor([1, 1, TOKENS], dtype=torch.int32, device=inputs.device)
    return [backend.grouped_product(inputs.normal(TOKENS, width), matrices if is_plain else matrices.mT, ends)]


def linear(backend: PortableBackend, inputs: Inputs, outputs: int, width: int, has_bias: bool) -> list[Tensor]:
    outputs = min(outputs, MAX_OUTPUTS + outputs % MAX_OUTPUTS)
    weight = inputs.normal(outputs, width, std=width**-0.5)
    bias = inputs.normal(outputs) if has_bias else None
    layer = backend.linear(weight, bias)
    return [layer(inputs.normal(1, rows, width)) for rows in (1, 37)]


def softmax(backend: PortableBackend, inputs: Inputs, vocabulary: int, softcap: float | None) -> list[Tensor]:
    transform = LogitTransform(scale=0.9, softcap=softcap, temperature=0.7)
    raw = inputs.normal(3, vocabulary, std=3)
    logsumexp, entropy = backend.softmax_statistics(raw, transform)
    terms = torch.cat([logsumexp[None], inputs.uniform(2, 3)])
    return [logsumexp, entropy, backend.softmax_gradient_(raw, transform, terms)]


def draw(backend: PortableBackend, inputs: Inputs, vocabulary: int, is_greedy: bool, has_floors: bool) -> list[Tensor]:
    logits = inputs.normal(3, vocabulary, std=3)
    rows = torch.tensor([0, 0, 0, 1, 2, 2, 2], device=inputs.device)
    floors = logits.amax(-1) - 2 if has_floors else None
    temperature = 0.0 if is_greedy else 1.3
    tokens, log_probs = backend.draw(logits, rows, inputs.uniform(len(rows), 2), temperature, floors)
    return [tokens, log_probs]


def adamw(backend: PortableBackend, inputs: Inputs) -> list[Tensor]:
    master, grad, exp_avg, exp_avg_sq = (inputs.uniform(TOKENS, 1021) for _ in range(4))
    copy = None if inputs.dtype == torch.float32 else torch.empty_like(master, dtype=inputs.dtype)
    step = torch.full((), 2.0, device=inputs.device)
    settings = AdamSettings(lr=0.5, beta1=0.8, beta2=0.9, eps=0.1, weight_decay=0.3, grad_factor=-0.6)
    backend.adamw([AdamTensors(master, grad, exp_avg, exp_avg_sq, step, copy)], settings)
    return [master, exp_avg, exp_avg_sq, step, master if copy is None else copy]
