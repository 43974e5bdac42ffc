"""Decoding from recorded graphs, since launching a step's kernels takes an accelerator longer than running them.

A graph is a whole step, from the embedding to the drawn tokens.
"""

import functools
import logging
import math
from collections.abc import Callable, Hashable

from torch import Tensor

from trainers import kernels
from trainers.config.errors import brief
from trainers.devices import Device, is_out_of_memory
from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.decode import DecodeShape, DecodeState
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.recorded import RecordedSteps, Step, table_width
from trainers.rollout.decoding.sequence import Batch

log = logging.getLogger(__name__)

MIN_ROWS = 8
ROW_MULTIPLE = 32  # Batches are padded to a power of two up to this size, and to a multiple of it beyond.
TOLERANCE = 0.01  # As a share of the norm. The same kernels should give the same bits.


class DecodeGraphs(RecordedSteps):
    """Records a graph for each padded shape at its first use. After one has failed, all steps run eagerly."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._recorder = device.recorder()  # None where there are no graphs.
        self._graphs: dict[Hashable, tuple[DecodeState, Step]] = {}

    def release(self) -> None:
        """Do nothing, since a graph's memory cannot be lent to the update."""

    def prepare(self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling) -> tuple[DecodeState, Step]:
        shape = DecodeShape.of(batch)
        if self._recorder:
            padded = self._padded(shape)
            key = (padded, sampling.temperature, sampling.top_k, sampling.top_p, sampling.stop_ids)
            if key in self._graphs:
                return self._graphs[key]
            state = DecodeState(padded, model.device)
            replay = self._record(state, functools.partial(state.step, model, cache, sampling), batch)
            if replay:
                self._graphs[key] = (state, replay)
                return state, replay
            self._recorder = None
            self._graphs = {}
        state = DecodeState(shape, model.device)
        return state, functools.partial(state.step, model, cache, sampling)

    def _start_over(self, weights: list[Tensor]) -> None:
        if self._recorder:
            self._reset()

    def _reset(self) -> None:
        self._graphs = {}
        self._recorder = self._device.recorder()  # The old one's memory has gone with its graphs.

    def _padded(self, shape: DecodeShape) -> DecodeShape:
        """Round a shape up, so that few graphs serve all batches."""
        power_of_two = max(MIN_ROWS, kernels.next_power_of_two(shape.samples))
        multiple = math.ceil(shape.samples / ROW_MULTIPLE) * ROW_MULTIPLE
        rows = min(power_of_two, multiple)
        return DecodeShape(rows=rows, samples=rows, steps=self._device.lookahead, blocks=table_width(shape.blocks))

    def _record(self, state: DecodeState, step: Callable[[], Tensor], batch: Batch) -> Step | None:
        """Return a replay that agrees with `step` on this batch."""
        assert self._recorder
        state.upload(batch, is_trial=True)
        expected = step().float()  # This also has each kernel chosen and compiled, which a recording could not do.
        if not kernels.can_replay(self._device.torch_device):
            return None
        try:
            state.clear()
            replay, hidden = self._recorder.record(step)
            state.upload(batch, is_trial=True)
            replay()
            rows = len(batch.sequences)
            difference = hidden[:rows].float() - expected[:rows]
            relative_error = (difference.norm() / expected[:rows].norm()).item()
            if relative_error < TOLERANCE:
                return replay
            reason = f"their results differ by {relative_error:.2g}"
        except Exception as error:  # As where a model's own code asks the host which experts to run.
            if is_out_of_memory(error):
                self._reset()  # A graph that is destroyed frees the work space of the BLAS, which the others use too.
                raise
            reason = f"recording fails ({brief(error)})"
        log.warning(f"Decoding goes on without graphs, with the same result and slower: {reason}.")
        return None
