"""The memory on the device that holds keys and values in blocks, and a hybrid's states in slots."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainers.kernels import AttentionSpec, Convolution, LayerCache, ScanInputs, ScanSpec, StateCache
from trainers.models.causal_lm import PackedLM
from trainers.rollout.decoding.block_manager import BlockCopy


class KVCache:
    """The caches of all layers. It has memory only between `allocate` and `release`, so that the update can have it."""

    def __init__(self, model: PackedLM) -> None:
        self._device = model.device
        self._examples = _Examples()
        with torch.no_grad():  # Configs state the layers' shapes in too many ways, so one token is run.
            model.run_body([0], [0], self._examples.attend, self._examples)
        self.token_bytes = sum(key.nbytes + value.nbytes for key, value in self._examples.tokens)
        self.state_bytes = sum(state.nbytes for state in self._examples.states)  # for each sequence
        self.layers: list[LayerCache] = []
        self.states: list[StateCache] = []
        # Recorded graphs find each new allocation through these.
        self._addresses = torch.zeros(len(self._examples.tokens), 2, dtype=torch.int64, device=self._device)
        self._state_addresses = torch.zeros(len(self._examples.states), 1, dtype=torch.int64, device=self._device)

    def allocate(self, num_blocks: int, num_slots: int) -> None:
        """Make room for that many blocks and slots, and for one more of each as scratch."""
        self.layers = [
            LayerCache.allocate(num_blocks + 1, key, value, addresses)
            for (key, value), addresses in zip(self._examples.tokens, self._addresses, strict=True)
        ]
        self.states = [
            StateCache.allocate(num_slots + 1, state, address)
            for state, address in zip(self._examples.states, self._state_addresses, strict=True)
        ]

    def release(self) -> None:
        self.layers = []
        self.states = []

    def copy(self, block_copies: Sequence[BlockCopy], state_copies: Sequence[BlockCopy]) -> None:
        if block_copies:
            sources, destinations = self._upload(block_copies)
            for layer in self.layers:
                layer.copy_blocks(sources, destinations)
        if state_copies:
            sources, destinations = self._upload(state_copies)
            for states, _ in self.states:
                states.index_copy_(0, destinations, states.index_select(0, sources))

    def _upload(self, copies: Sequence[BlockCopy]) -> Tensor:
        return torch.tensor(copies).T.contiguous().to(self._device)


class _Examples:
    """Stands in for attention and for `Recur`, and notes the shape and the dtype of what each layer would cache."""

    def __init__(self) -> None:
        self.tokens: list[tuple[Tensor, Tensor]] = []  # a key and a value
        self.states: list[Tensor] = []  # on the device, but with no memory of their own

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        self.tokens.append((key.to(query), value.to(query)))
        return value.new_zeros(1, query.shape[1], value.shape[2])

    def convolve(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        channels, taps = convolution.weight.shape
        self.states.append(inputs.new_zeros(()).expand(taps - 1, channels))
        return inputs

    def scan(self, inputs: ScanInputs, spec: ScanSpec) -> Tensor:
        _, heads, value_width = inputs.value.shape
        self.states.append(inputs.step.new_zeros(()).expand(heads, inputs.key.shape[2], value_width))
        return inputs.value
