"""The decode step. All that it reads and writes is on the device, so steps follow each other without the host."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.kernels import AttentionSpec
from trainers.models.causal_lm import PackedLM
from trainers.models.head import Head
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.draw import draw
from trainers.rollout.decoding.kv_cache import SCRATCH_BLOCK, KVCache
from trainers.rollout.decoding.scheduler import Batch

NOT_FORCED = -1


class DecodeShape(NamedTuple):
    rows: int
    samples: int
    steps: int
    blocks: int  # in a row's table

    @classmethod
    def of(cls, batch: Batch) -> "DecodeShape":
        """Return the smallest that holds the batch."""
        samples = sum(len(row.dice) for row in batch.rows)
        return cls(len(batch.rows), samples, batch.steps, max(len(row.blocks) for row in batch.rows))


class DecodeState:
    """The tensors of a batch. They stay where they are from batch to batch, as a recorded graph needs."""

    def __init__(self, shape: DecodeShape, device: torch.device) -> None:
        self._shape = shape
        rows, samples, steps, blocks = shape
        # One buffer holds all integer inputs, so that they are uploaded in one copy.
        self._sizes = [1, rows, rows, samples, steps * rows, rows * blocks]
        self._integers = torch.zeros(sum(self._sizes), dtype=torch.int64, device=device)
        self._step, self._tokens, self._positions, self._owners, forced, tables = self._integers.split(self._sizes)
        self._forced = forced.view(steps, rows)  # An environment's reply takes the place of what is drawn.
        self._tables = kernels.BlockTables(tables.view(rows, blocks), self._positions)
        self._uniforms = torch.zeros(steps, samples, 2, device=device)
        self._drawn = torch.zeros(steps, 2, samples, dtype=torch.int32, device=device)  # tokens; log-probs' bits

    def load(self, batch: Batch) -> None:
        """Upload a batch. Any rows beyond its own decode from position 0, in the scratch block."""
        rows, samples, steps, blocks = self._shape
        tokens, positions = np.zeros((2, rows), dtype=np.int64)
        forced = np.full((steps, rows), NOT_FORCED)
        tables = np.full((rows, blocks), SCRATCH_BLOCK)
        for index, row in enumerate(batch.rows):
            tokens[index] = row.tokens[-1]
            positions[index] = row.length - 1
            tables[index, : len(row.blocks)] = row.blocks
            if row.pending:
                reply = list(itertools.islice(row.pending, steps))
                forced[: len(reply), index] = reply
        owners = batch.owners()
        padding = samples - len(owners)
        step = np.zeros(1, dtype=np.int64)
        integers = [step, tokens, positions, np.pad(owners, (0, padding)), forced.ravel(), tables.ravel()]
        uniforms = np.pad(batch.uniforms(), [(0, steps - batch.steps), (0, padding), (0, 0)])
        self._integers.copy_(torch.from_numpy(np.concatenate(integers)))
        self._uniforms.copy_(torch.from_numpy(uniforms))

    def clear(self) -> None:
        """Make every row idle, so that a step changes only the scratch block."""
        self._integers.zero_()

    def step(self, model: PackedLM, cache: KVCache, sampling: Sampling) -> Tensor:
        """Draw a token for each sample, and make it the next step's input. Returns the hidden states."""
        layers = iter(cache.layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
            return kernels.decode_attention(query, key, value, layer, next(layers), self._tables)

        hidden = model.run_body(self._tokens, self._positions, attend)
        uniforms = self._uniforms.index_select(0, self._step)[0]
        tokens, log_probs = draw(model.logits(hidden), self._owners, uniforms, sampling)
        self._drawn.index_copy_(0, self._step, torch.stack([tokens.int(), log_probs.view(torch.int32)])[None])
        if self._shape.steps > 1:  # Then each row is one sample.
            forced = self._forced.index_select(0, self._step)[0]
            self._tokens.copy_(torch.where(forced == NOT_FORCED, tokens, forced))
            self._positions += 1
            self._step += 1
        return hidden

    def drawn(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Wait for the device, and return the batch's tokens and log-probs as [steps, samples]."""
        own = self._drawn.cpu().numpy()[: batch.steps, :, : DecodeShape.of(batch).samples]
        return own[:, 0], own[:, 1].view(np.float32)


@contextlib.contextmanager
def few_row_layers(model: torch.nn.Module) -> Iterator[None]:
    """Within it, the model's linear layers use the product that suits decoding, and have no gradient."""
    layers: list[Any] = [module for module in model.modules() if type(module) in (torch.nn.Linear, Head)]
    layers = [layer for layer in layers if "forward" not in vars(layer)]
    try:
        for layer in layers:
            vars(layer)["forward"] = kernels.few_row_linear(layer.weight, layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
