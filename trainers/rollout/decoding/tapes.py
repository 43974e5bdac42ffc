"""Decoding on a CPU from tapes, since the model's Python can take longer than its kernels do on many cores.

A row of padding would cost a CPU its products. So, unlike a graph, a tape serves just one number of rows.
"""

import functools
import logging
from collections import Counter
from collections.abc import Hashable

import numpy as np
from torch import Tensor

from trainers import kernels
from trainers.kernels.c import MAX_LINEAR_ROWS
from trainers.kernels.c.tape import Tapes
from trainers.models.causal_lm import PackedLM
from trainers.rollout.base import Sampling
from trainers.rollout.decoding.decode import DecodeShape, DecodeState
from trainers.rollout.decoding.kv_cache import KVCache
from trainers.rollout.decoding.recorded import RecordedSteps, Step, table_width
from trainers.rollout.decoding.sequence import Batch

log = logging.getLogger(__name__)

EAGER_STEPS = 16  # of a shape, before it is recorded. Recording costs as much as a dozen replays save.
MOST_TAPES = 128  # Each takes about a megabyte.


class DecodeTapes(RecordedSteps):
    """Records a step of each shape that comes often. If the model's code cannot be repeated, all steps run eagerly."""

    def __init__(self) -> None:
        super().__init__()
        self._tapes = Tapes([])
        self._steps: Counter[Hashable] = Counter()
        self._replays: dict[Hashable, tuple[DecodeState, Step]] = {}
        self._is_usable = True
        self._is_checked = False

    def release(self) -> None:
        self._tapes.release()

    def prepare(self, model: PackedLM, cache: KVCache, batch: Batch, sampling: Sampling) -> tuple[DecodeState, Step]:
        shape = DecodeShape.of(batch)
        # Only the table is padded, so that a replay gives the same bits as an eager step.
        padded = shape._replace(blocks=table_width(shape.blocks))
        key = (padded, sampling.temperature, sampling.top_k, sampling.top_p)
        if key in self._replays:
            state, replay = self._replays[key]
            if self._is_checked or self._check(state, replay, lambda: state.step(model, cache, sampling), batch):
                return state, replay

        self._steps[key] += 1
        is_worth_it = self._steps[key] > EAGER_STEPS and shape.rows <= MAX_LINEAR_ROWS and shape.steps == 1
        has_room = len(self._replays) < MOST_TAPES
        records = is_worth_it and has_room and self._is_usable and kernels.can_replay(model.device)
        state = DecodeState(padded if records else shape, model.device)
        step = functools.partial(state.step, model, cache, sampling)
        return state, functools.partial(self._record, key, state, step) if records else step

    def _start_over(self, weights: list[Tensor]) -> None:
        self._tapes = Tapes(weights)
        self._steps.clear()
        self._replays.clear()

    def _record(self, key: Hashable, state: DecodeState, step: Step) -> None:
        replay = self._tapes.record(step)
        if replay:
            self._replays[key] = (state, replay)
        else:  # As where a dynamic rotary embedding looks at the positions.
            self._is_usable = False

    def _check(self, state: DecodeState, replay: Step, step: Step, batch: Batch) -> bool:
        """Return whether the first tape agrees with the model's own code, on a later batch than its own."""
        results = []
        for run in (replay, step):
            state.upload(batch, is_trial=True)
            run()
            results.append(np.stack(state.download(batch)))
        self._is_checked = True
        if not np.array_equal(results[0], results[1], equal_nan=True):
            log.warning("Decoding goes on without tapes, with the same result and slower: their results differ.")
            self._is_usable = False
            self._replays.clear()
        return self._is_usable
