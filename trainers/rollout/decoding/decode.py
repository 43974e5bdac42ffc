"""The decode step. All that it reads and writes is on the device, so steps follow each other without the host."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.kernels import AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.block_manager import SCRATCH_BLOCK
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.sampling import sample_tokens
from trainers.rollout.decoding.sequence import Batch


class DecodeShape(NamedTuple):
    """The sizes of a `DecodeState`."""

    rows: int  # One for each sequence.
    samples: int
    steps: int
    blocks: int  # The width of a block table.

    @classmethod
    def of(cls, batch: Batch) -> "DecodeShape":
        """Return the smallest shape that holds the batch."""
        blocks = max(len(sequence.block_table) for sequence in batch.sequences)
        return cls(rows=len(batch.sequences), samples=batch.num_samples, steps=batch.steps, blocks=blocks)


class DecodeState:
    """The tensors of a batch. They stay where they are from batch to batch, as a recorded graph needs."""

    def __init__(self, shape: DecodeShape, device: torch.device) -> None:
        self._shape = shape
        rows, samples, steps, blocks = shape
        # One buffer holds all integer inputs, so that they are uploaded in one copy.
        sizes = [1, rows, rows, rows, 2 * rows, samples, rows * blocks]
        self._integers = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        step, tokens, positions, offsets, slots, sample_rows, block_tables = self._integers.split(sizes)
        self._step = step  # [1]
        self._tokens = tokens  # [rows]
        self._positions = positions  # [rows]
        self._position_offsets = offsets  # [rows]
        self._slots = kernels.StateSlots(*slots.view(2, rows))
        self._sample_rows = sample_rows  # [samples]
        self._block_tables = kernels.BlockTables(block_tables.view(rows, blocks), positions)
        self._uniforms = torch.zeros(steps, samples, 2, device=device)
        # Each step's tokens and the bits of their log-probs, so that they are downloaded in one copy.
        self._outputs = torch.zeros(steps, 2, samples, dtype=torch.int32, device=device)

    def upload(self, batch: Batch, is_trial: bool = False) -> None:
        """Copy a batch to the device. Any rows beyond its own decode from position 0, in the scratch block.

        A trial leaves a hybrid's states as they are, so that its step can be taken again.
        """
        rows, samples, steps, blocks = self._shape
        tokens = np.zeros(rows, dtype=np.int64)
        positions = np.zeros(rows, dtype=np.int64)
        offsets = np.zeros(rows, dtype=np.int64)
        slots = np.full((2, rows), SCRATCH_BLOCK)  # to read, and to write
        block_tables = np.full((rows, blocks), SCRATCH_BLOCK)
        for row, sequence in enumerate(batch.sequences):
            tokens[row] = sequence.tokens[-1]
            positions[row] = sequence.length - 1
            offsets[row] = sequence.position_offset
            if sequence.state_table:
                slots[: 1 if is_trial else 2, row] = sequence.state_table[0]
            block_tables[row, : len(sequence.block_table)] = sequence.block_table

        sample_rows = batch.sample_rows()
        spare_samples = samples - len(sample_rows)
        sample_rows = np.pad(sample_rows, (0, spare_samples))
        uniforms = np.pad(batch.uniforms(), [(0, steps - batch.steps), (0, spare_samples), (0, 0)])
        step = np.zeros(1, dtype=np.int64)
        integers = np.concatenate([step, tokens, positions, offsets, slots.ravel(), sample_rows, block_tables.ravel()])
        self._integers.copy_(torch.from_numpy(integers))
        self._uniforms.copy_(torch.from_numpy(uniforms))

    def clear(self) -> None:
        """Make every row idle, so that a step changes only the scratch block."""
        self._integers.zero_()

    def step(self, model: PackedLM, cache: KVCache, sampling: Sampling) -> Tensor:
        """Draw a token for each sample, and make it the next step's input. Return the hidden states, [rows, hidden]."""
        layer_caches = iter(cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
            return kernels.decode_attention(query, key, value, layer, next(layer_caches), self._block_tables)

        positions = self._positions + self._position_offsets if model.image_encoder else self._positions
        hidden = model.run_body(self._tokens, positions, attend, _StepRecurrence(iter(cache.states), self._slots))
        uniforms = self._uniforms.index_select(0, self._step)[0]  # [samples, 2]
        logits = model.logits(hidden)  # [rows, vocabulary]
        tokens, log_probs = sample_tokens(logits, self._sample_rows, uniforms, sampling, model.media_token_ids)
        output = torch.stack([tokens.int(), log_probs.view(torch.int32)])  # [2, samples]
        self._outputs.index_copy_(0, self._step, output[None])

        if self._shape.steps > 1:  # Then each row is one sample.
            self._tokens.copy_(tokens)
            self._positions += 1
            self._step += 1
            if cache.states:  # A turn that has ended keeps the state that its next one goes on from.
                for stop_id in sampling.stop_ids:
                    self._slots.write.masked_fill_(tokens == stop_id, SCRATCH_BLOCK)
        return hidden

    def download(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Wait for the device, and return the batch's tokens and log-probs, both as [steps, samples]."""
        outputs = self._outputs.cpu().numpy()[: batch.steps, :, : batch.num_samples]
        return outputs[:, 0], outputs[:, 1].view(np.float32)


class _StepRecurrence(NamedTuple):
    """The `Recur` of a decode step, in which each token is of another sequence."""

    caches: Iterator[kernels.StateCache]
    slots: kernels.StateSlots

    def convolve(self, inputs: Tensor, convolution: kernels.Convolution) -> Tensor:
        return kernels.convolve_step(inputs, convolution, next(self.caches), self.slots)

    def scan(self, inputs: kernels.ScanInputs, spec: kernels.ScanSpec) -> Tensor:
        return kernels.scan_step(inputs, spec, next(self.caches), self.slots)
