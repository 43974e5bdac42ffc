"""From hidden states to log-probs, entropy and the log-partition, a slice of the vocabulary at a time.

The matrix products are torch's, and the backend makes the passes over their results. The first slices of logits are
kept for the backward pass, up to a fixed size. It computes the others again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels import probes
from trainers.kernels.arguments import LogitTransform
from trainers.kernels.dispatch import PORTABLE, select_backend
from trainers.planning.activations import KEPT_LOGITS

CPU_LOGITS = 2**21  # in a slice, so that it stays in the cache
ACCELERATOR_LOGITS = 2**26  # in a slice, so that it fills the device
MIN_WIDTH = 256  # A slice's width is a multiple of this.


class Targets:
    """The tokens to score, and the hidden states that predict them.

    Samples that share a beginning name the same state, and often the same token after it. So each distinct state is one
    *row* of logits, and each distinct *pair* of row and token is scored once. The host finds them, so that nothing has
    to wait for the device.

    Attributes:
        state_of_row: [rows], an index into the hidden states.
        row_of_pair, token_of_pair: [pairs], in ascending order of tokens.
        pair_of_target: [targets].
    """

    def __init__(self, sources: np.ndarray, tokens: np.ndarray, device: torch.device) -> None:
        self.host_sources = sources
        self.host_tokens = tokens
        state_of_row, row_of_target = np.unique(sources, return_inverse=True)
        row_count = max(len(state_of_row), 1)
        pair_keys, pair_of_target = np.unique(tokens.astype(np.int64) * row_count + row_of_target, return_inverse=True)
        token_of_pair, row_of_pair = np.divmod(pair_keys, row_count)
        self._host_token_of_pair = token_of_pair

        arrays = [state_of_row, row_of_pair, token_of_pair, pair_of_target]
        uploaded = torch.from_numpy(np.concatenate(arrays)).to(device)  # in one copy
        sizes = [len(array) for array in arrays]
        self.state_of_row, self.row_of_pair, self.token_of_pair, self.pair_of_target = uploaded.split(sizes)

    def pairs_in(self, columns: slice) -> slice:
        """Return which pairs have their token in this slice of the vocabulary."""
        return _entries_within(self._host_token_of_pair, columns)

    def locate(self, pairs: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Return the rows and columns of those pairs in the logits of that slice."""
        return self.row_of_pair[pairs], self.token_of_pair[pairs] - columns.start


class TrainedRows(NamedTuple):
    """Rows of weights that take the place of some tokens' in a frozen head. Only they get a gradient."""

    host_tokens: list[int]  # in ascending order
    tokens: Tensor  # the same, on the device
    weight: Tensor  # [tokens, width]

    def within(self, columns: slice) -> slice:
        """Return which of them lie in this slice of the vocabulary."""
        return _entries_within(self.host_tokens, columns)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    targets: Targets,
    trained_rows: TrainedRows | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's log-prob, and the entropy and the log-partition of the distribution that it is drawn from.

    `hidden` is [tokens, width], and `weight` is [vocabulary, width]. All results are [targets] in fp32.
    """
    states = hidden.index_select(0, targets.state_of_row)
    trained_weight = trained_rows.weight if trained_rows else None  # Autograd does not look inside a tuple.
    keep_logits = torch.is_grad_enabled()
    pair_log_probs, row_entropy, row_logsumexp = _LogProbs.apply(
        states, weight, bias, trained_weight, trained_rows, transform, targets, keep_logits
    )
    row_of_target = targets.row_of_pair[targets.pair_of_target]
    return pair_log_probs[targets.pair_of_target], row_entropy[row_of_target], row_logsumexp[row_of_target]


class _LogProbs(torch.autograd.Function):
    """Gives a log-prob for each pair, and the others for each row. *Raw* logits are those before the transform."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        trained_weight: Tensor | None,
        trained_rows: TrainedRows | None,
        transform: LogitTransform,
        targets: Targets,
        keep_logits: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend = select_backend(probes.softmax, hidden, len(weight), transform.softcap)
        pair_raw = hidden.new_empty(len(targets.row_of_pair))
        statistics = []
        ctx.kept_raw = {}
        for columns in _vocabulary_slices(hidden, weight):
            raw = _raw_logits(hidden, _weight_slice(weight, columns, trained_rows), bias, columns)
            pairs = targets.pairs_in(columns)
            pair_raw[pairs] = raw[targets.locate(pairs, columns)]
            statistics.append(backend.softmax_statistics(raw, transform))
            if keep_logits and columns.stop * len(hidden) <= KEPT_LOGITS:
                ctx.kept_raw[columns.start] = raw

        slice_logsumexp, slice_entropy = torch.stack(statistics).unbind(1)  # each [slices, rows]
        logsumexp = slice_logsumexp.logsumexp(0)
        # The entropy is that of the choice of a slice, plus the expected entropy within it.
        slice_probs = slice_logsumexp.softmax(0)
        slice_surprisal = logsumexp - slice_logsumexp
        entropy = (slice_probs * (slice_surprisal + slice_entropy)).sum(0)

        ctx.save_for_backward(hidden, weight, bias, pair_raw, logsumexp, entropy)
        ctx.backend = backend
        ctx.transform = transform
        ctx.targets = targets
        ctx.trained_rows = trained_rows
        return transform(pair_raw) - logsumexp[targets.row_of_pair], entropy, logsumexp

    @staticmethod
    def backward(
        ctx: Any, log_prob_grad: Tensor, entropy_grad: Tensor, logsumexp_grad: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, pair_raw, logsumexp, entropy = ctx.saved_tensors
        transform: LogitTransform = ctx.transform
        targets: Targets = ctx.targets
        trained_rows: TrainedRows = ctx.trained_rows

        # A logit with log-prob l gets exp(l) * (constant + slope * l). A pair's also gets that pair's own gradient.
        row_grad = torch.zeros_like(logsumexp).index_add_(0, targets.row_of_pair, log_prob_grad)
        constant = logsumexp_grad - row_grad - entropy_grad * entropy
        slope = -entropy_grad
        terms = torch.stack([logsumexp, constant, slope])

        # At a likely token those two parts nearly cancel, so they are added in fp32.
        softmax_part = pair_raw.float().clone()
        PORTABLE.softmax_gradient_(softmax_part[:, None], transform, terms[:, targets.row_of_pair])
        own_part = log_prob_grad * transform.derivative(transform(pair_raw))
        pair_raw_grad = (softmax_part + own_part).to(hidden.dtype)

        _, needs_weight_grad, needs_bias_grad, needs_trained_grad, *_ = ctx.needs_input_grad
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if needs_weight_grad else None
        bias_grad = torch.empty_like(bias) if needs_bias_grad else None
        trained_grad = torch.empty_like(trained_rows.weight) if needs_trained_grad else None
        for columns in _vocabulary_slices(hidden, weight):
            weight_slice = _weight_slice(weight, columns, trained_rows)
            raw = ctx.kept_raw.pop(columns.start, None)
            if raw is None:
                raw = _raw_logits(hidden, weight_slice, bias, columns)
            raw_grad = ctx.backend.softmax_gradient_(raw, transform, terms)  # [rows, columns]
            pairs = targets.pairs_in(columns)
            raw_grad[targets.locate(pairs, columns)] = pair_raw_grad[pairs]

            if raw_grad.dtype == torch.float32:
                hidden_grad.addmm_(raw_grad, weight_slice)
            else:
                hidden_grad += raw_grad @ weight_slice
            if weight_grad is not None:
                torch.mm(raw_grad.T, hidden, out=weight_grad[columns])
            if bias_grad is not None:
                bias_grad[columns] = raw_grad.sum(0)
            if trained_grad is not None:
                trained = trained_rows.within(columns)
                trained_grad[trained] = raw_grad[:, trained_rows.tokens[trained] - columns.start].T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, trained_grad, None, None, None, None


def _vocabulary_slices(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    budget = CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS
    affordable_width = budget // max(len(hidden), 1)
    width = max(1, affordable_width // MIN_WIDTH) * MIN_WIDTH
    vocabulary = len(weight)
    for start in range(0, vocabulary, width):
        yield slice(start, min(start + width, vocabulary))


def _weight_slice(weight: Tensor, columns: slice, trained_rows: TrainedRows | None) -> Tensor:
    """Return the head's weights for a slice of the vocabulary. Only a slice that has trained rows is copied."""
    if trained_rows:
        trained = trained_rows.within(columns)
        if trained.start < trained.stop:
            offsets = trained_rows.tokens[trained] - columns.start
            return weight[columns].index_copy(0, offsets, trained_rows.weight[trained])
    return weight[columns]


def _raw_logits(hidden: Tensor, weight_slice: Tensor, bias: Tensor | None, columns: slice) -> Tensor:
    return F.linear(hidden, weight_slice, None if bias is None else bias[columns])


def _entries_within(sorted_tokens: np.ndarray | list[int], columns: slice) -> slice:
    start, stop = np.searchsorted(sorted_tokens, [columns.start, columns.stop]).tolist()
    return slice(start, stop)
