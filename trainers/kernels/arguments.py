"""What the operations take besides plain tensors. Every backend reads these in the same way."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainers.data.tree import Tree

T = TypeVar("T")

BLOCK = 32  # tokens in a block of the KV cache
BUCKET = 256  # tokens of the vocabulary in one step of a draw's first search
MIN_LOG_PROB = -1e4  # Entropy floors log-probs here, so that an impossible token does not give 0 * inf.


class AttentionWindow(NamedTuple):
    """How far back a layer looks: over its last `sliding` positions, within its `chunk`, or by default all the way."""

    sliding: int | None = None
    chunk: int | None = None

    def first_position(self, positions: Tensor) -> Tensor:
        """Return the earliest position that a query at each of `positions` may read."""
        if self.sliding:
            return (positions - self.sliding + 1).clamp(min=0)
        if self.chunk:
            return positions - positions % self.chunk
        return torch.zeros_like(positions)


class AttentionSpec(NamedTuple):
    """What a layer asks of attention."""

    scale: float
    window: AttentionWindow
    softcap: float | None
    sinks: Tensor | None  # [heads]: logits that take a share of the softmax, and have no value


class TreeMask:
    """Which tokens of a pack see each other. One mask serves all layers of a pass.

    Query i reads key j if j <= i < ends[j] and positions[j] >= first[i]. `ends` and `positions` are the tree's, and
    `first` is the window's `first_position` of each query.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree = tree
        self.device = device
        self._cache: dict[Hashable, Any] = {}

    def bounds(self, window: AttentionWindow) -> Tensor:
        """Return `ends`, `positions` and `first` as the rows of one int32 tensor on the device."""

        def upload() -> Tensor:
            positions = torch.from_numpy(self.tree.positions)
            rows = [torch.from_numpy(self.tree.ends), positions, window.first_position(positions)]
            return torch.stack(rows).to(self.device, torch.int32)

        return self.cached(("bounds", window), upload)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` works out from the tree. Only the first layer that asks for `key` calls it."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


class LayerCache(NamedTuple):
    """One layer's keys and values, in blocks. Keys are transposed, so that a block's scores lie along a vector."""

    keys: Tensor  # [blocks, heads, width, BLOCK]
    values: Tensor  # [blocks, heads, BLOCK, width]
    # The addresses of the two, as int64 on the device. Native backends find them here and not in their own arguments,
    # so that a recorded graph also serves the next rollout's cache.
    addresses: Tensor

    @classmethod
    def allocate(cls, blocks: int, key: Tensor, value: Tensor, addresses: Tensor) -> "LayerCache":
        """Make a cache for keys and values like these, [tokens, heads, width], and note its place in `addresses`."""
        _, heads, key_width = key.shape
        value_width = value.shape[2]
        # Zeros, because the portable backend multiplies unused slots by their zero weights.
        keys = key.new_zeros(blocks, heads, key_width, BLOCK)
        values = value.new_zeros(blocks, heads, BLOCK, value_width)
        addresses.copy_(torch.tensor([keys.data_ptr(), values.data_ptr()]))
        return cls(keys, values, addresses)

    def write(self, blocks: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Store each token's key and value, [tokens, heads, width], at its offset in its block."""
        self.keys[blocks, :, :, offsets] = key
        self.values[blocks, :, offsets] = value

    def copy_blocks(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy each of the blocks `sources` over its block in `destinations`."""
        for store in (self.keys, self.values):
            store.index_copy_(0, destinations, store.index_select(0, sources))


class BlockTables(NamedTuple):
    """Where the sequences that are being decoded lie in the cache. Position p is in block `blocks[row, p // BLOCK]`."""

    blocks: Tensor  # [rows, most blocks], int64; the entries past a row's last block name any valid one
    positions: Tensor  # [rows], int64: of each row's newest token


class Convolution(NamedTuple):
    """A causal convolution that treats each channel by itself."""

    weight: Tensor  # [channels, taps]; the last tap is the newest token's
    bias: Tensor | None  # [channels]
    has_silu: bool


class ConvolutionWindows(NamedTuple):
    """Which inputs each output of a convolution sees. The sequences lie end to end, each after what precedes it."""

    sources: Tensor  # [places]: the input at each
    places: Tensor  # [outputs]: where the inputs of its taps begin


class ScanInputs(NamedTuple):
    """What each token brings to a linear recurrence, whose state is [heads, key width, value width] in fp32.

    state = exp(decay) * state
    state += key.T @ (step * value)                  in a state-space layer
    state += key.T @ (step * (value - key @ state))  under the delta rule
    output = query @ state
    """

    query: Tensor  # [..., key heads, key width]; each serves a run of the heads
    key: Tensor
    value: Tensor  # [..., heads, value width]
    step: Tensor  # [..., heads], in fp32
    decay: Tensor  # [..., heads], in fp32 and at most 0


class ScanSpec(NamedTuple):
    """Which recurrence a layer has."""

    is_delta: bool
    rates: Tensor | None = None  # [heads]; in a state-space layer, decay is rates * step


class StateCache(NamedTuple):
    """One convolution's last inputs, or one recurrence's state, in a slot for each sequence."""

    states: Tensor  # [slots, taps - 1, channels], or [slots, heads, key width, value width] in fp32
    address: Tensor  # [1]. Native backends find the states by this, as they find those of a `LayerCache`.

    @classmethod
    def allocate(cls, slots: int, like: Tensor, address: Tensor) -> "StateCache":
        """Make a cache for states like this one, and note its place in `address`."""
        states = like.new_zeros(slots, *like.shape)
        address.fill_(states.data_ptr())
        return cls(states, address)


class StateSlots(NamedTuple):
    """Where each row of a decode step finds its state, and where it leaves the next. Both are [rows], int64."""

    read: Tensor
    write: Tensor


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head, and the temperature after that."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def from_config(cls, config: Any) -> "LogitTransform":
        multiplier = getattr(config, "logit_scale", None) or 1.0  # as Cohere's has
        divisor = getattr(config, "logits_scaling", None) or 1.0  # as Granite's has
        return cls(scale=multiplier / divisor, softcap=getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: Tensor) -> Tensor:
        """Return the logits, in fp32."""
        logits = raw.float()
        if self.scale != 1:
            logits = logits * self.scale
        logits = soft_cap(logits, self.softcap)
        if self.temperature != 1:
            logits = logits / self.temperature
        return logits

    def derivative(self, logits: Tensor) -> Tensor | float:
        """Return the transform's derivative where it gave these logits."""
        linear = self.scale / self.temperature
        if not self.softcap:
            return linear
        tanh = logits * (self.temperature / self.softcap)
        return linear * (1 - tanh**2)


class AdamTensors(NamedTuple):
    """One parameter's part in a step of AdamW."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor  # the count so far, as torch's optimizer keeps it
    copy: Tensor | None  # what the model computes with, if that is not the master


class AdamSettings(NamedTuple):
    """What all parameters of a group share in a step of AdamW."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_factor: float  # clips the gradient, and undoes the loss's scale


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    """Squash the scores smoothly to within `cap`, if there is one."""
    return torch.tanh(scores / cap) * cap if cap else scores
