"""Decoding from recorded kernels, since launching them one by one takes an accelerator longer than running them.

The model is recorded in the pieces between its attentions, which change shape with every token and run as they are.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import brief
from trainers.devices import Recorder, is_out_of_memory
from trainers.models.attention import Attend, Layer
from trainers.models.causal_lm import PackedLM

log = logging.getLogger(__name__)

FEWEST_ROWS = 8
TOLERANCE = 0.01  # of the norm; the same kernels should give the same bits


class Graphs:
    """For as long as the model's weights stay where they are."""

    def __init__(self, model: PackedLM, recorder: Recorder) -> None:
        self._model, self._recorder = model, recorder
        self._recordings: dict[int, _Recording] = {}
        self.has_failed = self.lacks_room = False

    def hidden(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        """As the model's own."""
        rows = max(FEWEST_ROWS, 1 << (len(tokens) - 1).bit_length())
        if not (self.has_failed or rows in self._recordings):
            self._record(rows)
        return (self._model.hidden if self.has_failed else self._recordings[rows])(tokens, positions, attend)

    def _record(self, rows: int) -> None:
        tokens = torch.arange(rows, device=self._model.device) % 7 + 1
        try:
            recording = self._recordings[rows] = _Recording(self._model, rows, self._recorder)
            due, got = (run(tokens, tokens, _mixing).float() for run in (self._model.hidden, recording))
            gap = ((got - due).norm() / due.norm()).item()
            obstacle = None if gap < TOLERANCE else f"their results differ by {gap:.2g}"
        except Exception as error:  # as where a mixture of experts asks the host which to run
            obstacle, self.lacks_room = f"recording fails ({brief(error)})", is_out_of_memory(error)
        if obstacle:
            log.warning(f"Decoding goes on without graphs, with the same result and slower: {obstacle}.")
            self.has_failed, self._recordings = True, {}


class _Recording:
    def __init__(self, model: PackedLM, rows: int, recorder: Recorder) -> None:
        self._tokens, self._positions = torch.zeros(2, rows, dtype=torch.int64, device=model.device)
        self._pieces: list[tuple[Callable[[], None], Tensor, Tensor, Tensor, Layer, Tensor]] = []

        def pause(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            output = value.new_zeros(*query.shape[:2], value.shape[2])
            self._pieces.append((recorder.end(), query, key, value, layer, output))
            recorder.begin()
            return output

        with recorder.session():
            model.hidden(self._tokens, self._positions, _mixing)  # libraries set themselves up in a first call
            recorder.begin()
            self._hidden = model.hidden(self._tokens, self._positions, pause)
            self._last = recorder.end()

    def __call__(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        count = len(tokens)
        self._tokens[:count], self._positions[:count] = torch.as_tensor(tokens), torch.as_tensor(positions)
        for replay, query, key, value, layer, output in self._pieces:
            replay()
            output[:count] = attend(query[:count], key[:count], value[:count], layer)
        self._last()
        return self._hidden[:count].clone()


def _mixing(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
    """Stands in for attention. It needs no cache, and depends on all its inputs."""
    return (value + key[..., :1]).mean(1, keepdim=True) * query[..., :1].sigmoid()
