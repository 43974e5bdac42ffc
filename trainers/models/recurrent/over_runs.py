"""Convolutions and scans over the runs of a pass. A prompt's state is computed once, and its responses fork from it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers import kernels
from trainers.kernels import Convolution, ConvolutionWindows, ScanInputs, ScanSpec
from trainers.models.recurrent.runs import Run, in_waves


class _Waves(NamedTuple):
    """The runs of each wave, padded to one length and laid end to end."""

    members: list[list[int]]
    sizes: list[int]  # the tokens of each wave, with its padding
    sources: Tensor  # for each place, its token; padding repeats the first
    is_real: Tensor  # [places, 1]
    places: Tensor  # for each token, a place that has it


class _Windows(NamedTuple):
    """The runs end to end, each after the inputs that precede it. Those of the roots come after the pass's tokens."""

    of_tokens: ConvolutionWindows
    last_inputs: Tensor  # [kept runs, taps - 1]


class RunRecurrence:
    """A `Recur` for one pass, with a gradient. Each root starts from nothing, unless a subclass gives it a state."""

    def __init__(self, runs: Sequence[Run], device: torch.device, kept: Sequence[int] = ()) -> None:
        """The last states of the runs in `kept` go to `keep_states`."""
        self._runs = runs
        self._device = device
        self._kept = kept
        self._roots = [index for index, run in enumerate(runs) if run.parent is None]
        self._token_count = max(int(run.tokens[-1]) for run in runs) + 1
        self._windows: dict[int, _Windows] = {}  # by the number of taps

    def first_states(self, zeros: Tensor) -> Tensor:
        """Return the states that a layer's roots start from, shaped like `zeros`."""
        return zeros

    def keep_states(self, states: Tensor) -> None:
        """Take the states in which the same layer's kept runs end."""

    def convolve(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        channels, taps = convolution.weight.shape
        if taps not in self._windows:
            self._windows[taps] = self._lay_out_windows(taps - 1)
        windows = self._windows[taps]
        earlier = self.first_states(inputs.new_zeros(len(self._roots), taps - 1, channels))
        inputs = torch.cat([inputs, earlier.flatten(0, 1)])
        if self._kept:
            self.keep_states(inputs[windows.last_inputs])
        return kernels.convolve(inputs, convolution, windows.of_tokens)

    def scan(self, inputs: ScanInputs, spec: ScanSpec) -> Tensor:
        waves = self._waves
        _, heads, value_width = inputs.value.shape
        zeros = inputs.step.new_zeros(len(self._roots), heads, inputs.key.shape[2], value_width)
        first_states = dict(zip(self._roots, self.first_states(zeros), strict=True))
        last_states: dict[int, Tensor] = {}

        # One gather and one split: gathering for each wave would give each a gradient as large as the pass.
        placed = ScanInputs(*(tensor.index_select(0, waves.sources) for tensor in inputs))
        placed = placed._replace(step=placed.step * waves.is_real, decay=placed.decay * waves.is_real)
        outputs = []
        for members, *tensors in zip(waves.members, *(tensor.split(waves.sizes) for tensor in placed), strict=True):
            states = []
            for index in members:
                parent = self._runs[index].parent
                states.append(first_states[index] if parent is None else last_states[parent])
            by_run = ScanInputs(*(tensor.unflatten(0, (len(members), -1)) for tensor in tensors))
            output, last = kernels.scan(by_run, spec, torch.stack(states))
            last_states.update(zip(members, last, strict=True))
            outputs.append(output.flatten(0, 1))
        if self._kept:
            self.keep_states(torch.stack([last_states[index] for index in self._kept]))
        return torch.cat(outputs).index_select(0, waves.places)

    @functools.cached_property
    def _waves(self) -> _Waves:
        members = list(in_waves(self._runs))
        padded = []
        for wave in members:
            tokens = np.full((len(wave), len(self._runs[wave[0]].tokens)), -1)
            for row, index in enumerate(wave):
                tokens[row, : len(self._runs[index].tokens)] = self._runs[index].tokens
            padded.append(tokens.ravel())
        sources = np.concatenate(padded)
        is_real = sources >= 0
        places = np.empty(self._token_count, int)
        places[sources[is_real]] = np.flatnonzero(is_real)
        return _Waves(members, list(map(len, padded)), *self._upload(sources.clip(0), is_real[:, None], places))

    def _lay_out_windows(self, earlier: int) -> _Windows:
        before_roots = iter(self._token_count + np.arange(len(self._roots) * earlier).reshape(len(self._roots), -1))
        sources = []
        last_inputs: list[np.ndarray] = []
        places = np.empty(self._token_count, int)
        outputs = 0
        for tokens, parent in self._runs:
            sources.append(np.append(next(before_roots) if parent is None else last_inputs[parent], tokens))
            last_inputs.append(sources[-1][len(tokens) :])
            places[tokens] = outputs + np.arange(len(tokens))
            outputs += len(sources[-1])
        *of_tokens, kept = self._upload(np.concatenate(sources), places, np.stack(last_inputs)[list(self._kept)])
        return _Windows(ConvolutionWindows(*of_tokens), kept)

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self._device) for array in arrays]
