"""Decoding from recorded graphs, since launching a step's kernels takes an accelerator longer than running them.

A graph is a whole step, from the embedding to the drawn tokens. It is kept for as long as the weights stay in place.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Hashable

import torch

from trainers import kernels
from trainers.config.errors import brief
from trainers.devices import Device, is_out_of_memory
from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.decode import DecodeShape, DecodeState
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.scheduler import Batch

log = logging.getLogger(__name__)

FEWEST_ROWS = 8
ROWS_APART = 32  # Batches are padded to a power of two up to this size, and to a multiple of it beyond.
FEWEST_BLOCKS = 256  # in a table; a kernel reads only those in use, so a wide table costs just its upload
TOLERANCE = 0.01  # of the norm; the same kernels should give the same bits

Step = Callable[[], object]


class Graphs:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._recorder = device.recorder()
        self._weights: list[int] = []  # the addresses that the graphs read
        self._recorded: dict[Hashable, tuple[DecodeState, Step]] = {}

    def follow(self, model: PackedLM) -> None:
        """Forget the graphs if the weights have moved, as they do when an engine gathers them for each rollout."""
        weights = [tensor.data_ptr() for tensor in itertools.chain(model.parameters(), model.buffers())]
        if self._recorder and weights != self._weights:
            self._forget()
        self._weights = weights

    def prepare(self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling) -> tuple[DecodeState, Step]:
        """Return a state that can take the batch, and what runs a step on it: a graph, if there can be one."""
        if self._recorder:
            shape = self._padded(DecodeShape.of(batch))
            key = (shape, sampling.temperature, sampling.top_k, sampling.top_p)
            if key not in self._recorded:
                state = DecodeState(shape, model.device)
                if replay := self._record(state, functools.partial(state.step, model, cache, sampling), batch):
                    self._recorded[key] = state, replay
                else:
                    self._recorder, self._recorded = None, {}
            if key in self._recorded:
                return self._recorded[key]
        state = DecodeState(DecodeShape.of(batch), model.device)
        return state, functools.partial(state.step, model, cache, sampling)

    def _forget(self) -> None:
        self._recorded = {}
        self._recorder = self._device.recorder()  # The old one's memory has gone with its graphs.

    def _padded(self, shape: DecodeShape) -> DecodeShape:
        rows = max(FEWEST_ROWS, kernels.next_power_of_two(shape.samples))
        rows = min(rows, -(-shape.samples // ROWS_APART) * ROWS_APART)
        return DecodeShape(
            rows, rows, self._device.lookahead, max(FEWEST_BLOCKS, kernels.next_power_of_two(shape.blocks))
        )

    def _record(self, state: DecodeState, step: Callable[[], torch.Tensor], batch: Batch) -> Step | None:
        """Return a replay that agrees with `step` on this batch. Running a batch's first step again does no harm."""
        assert self._recorder
        state.load(batch)
        due = step().float()  # It also has each kernel chosen and compiled, which a recording could not do.
        if not kernels.can_replay(self._device.torch_device):
            return None
        try:
            state.clear()
            replay, hidden = self._recorder.record(step)
            state.load(batch)
            replay()
            rows = len(batch.rows)
            gap = ((hidden[:rows].float() - due[:rows]).norm() / due[:rows].norm()).item()
            if gap < TOLERANCE:
                return replay
            obstacle = f"their results differ by {gap:.2g}"
        except Exception as error:  # as where a mixture of experts asks the host which to run
            if is_out_of_memory(error):
                self._forget()  # A graph that is destroyed frees the work space of the BLAS, which the others use too.
                raise
            obstacle = f"recording fails ({brief(error)})"
        log.warning(f"Decoding goes on without graphs, with the same result and slower: {obstacle}.")
        return None
