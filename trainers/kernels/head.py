"""From hidden states to log-probs and entropy, a slice of the vocabulary at a time.

The products are torch's, and the form does the passes over their results. The backward pass finds the first slices
kept, up to a fixed size, and computes the others again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels import probes
from trainers.kernels.arguments import LogitRule
from trainers.kernels.dispatch import PORTABLE, select_backend
from trainers.planning.memory import KEPT_LOGITS

CPU_LOGITS = 2**21  # a slice stays in the cache
ACCELERATOR_LOGITS = 2**26  # a slice fills the device
MIN_WIDTH = 256


class Targets:
    """The tokens to score, and the hidden states that predict them.

    Samples that share a beginning name the same state, and often the same token after it. Each such pair is computed
    once. The host sorts them out, so that nothing has to wait for the device.
    """

    def __init__(self, sources: np.ndarray, tokens: np.ndarray, device: torch.device) -> None:
        states, rows = np.unique(sources, return_inverse=True)
        count = max(len(states), 1)
        pairs, pair_of_target = np.unique(tokens.astype(np.int64) * count + rows, return_inverse=True)
        self._sorted_tokens, pair_rows = np.divmod(pairs, count)
        parts = [states, pair_rows, self._sorted_tokens, pair_of_target]
        uploaded = torch.from_numpy(np.concatenate(parts)).to(device).split([len(part) for part in parts])
        self.states, self.rows, self.tokens, self.pair_of_target = uploaded

    def pairs_in(self, part: slice) -> slice:
        """Return which pairs have their token in this slice of the vocabulary."""
        return slice(*np.searchsorted(self._sorted_tokens, [part.start, part.stop]).tolist())


class Replacement(NamedTuple):
    """Rows that take the place of some of a frozen head's. Only they get a gradient."""

    host_tokens: list[int]  # in ascending order
    tokens: Tensor
    rows: Tensor

    def within(self, part: slice) -> slice:
        """Return which of the rows lie in this slice of the vocabulary."""
        return slice(*np.searchsorted(self.host_tokens, [part.start, part.stop]).tolist())


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rule: LogitRule,
    targets: Targets,
    replacement: Replacement | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob, and the entropy of the distribution that it is drawn from, both in fp32."""
    needed = hidden.index_select(0, targets.states)
    rows = replacement.rows if replacement else None  # Autograd does not look inside a tuple.
    keeps = torch.is_grad_enabled()
    pair_log_probs, entropy = _LogProbs.apply(needed, weight, bias, rows, replacement, rule, targets, keeps)
    return pair_log_probs[targets.pair_of_target], entropy[targets.rows[targets.pair_of_target]]


class _LogProbs(torch.autograd.Function):
    """It gives a log-prob for each pair of row and token, and an entropy for each row."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        replacement: Replacement | None,
        rule: LogitRule,
        targets: Targets,
        keeps: bool,
    ) -> tuple[Tensor, Tensor]:
        backend = select_backend(probes.softmax, hidden, len(weight), rule.softcap)
        picked = hidden.new_empty(len(targets.rows))  # the head's raw output for each pair
        statistics = []
        ctx.kept = {}
        for part in _slices(hidden, weight):
            raw = _raw_logits(hidden, _slice_of(weight, part, replacement), bias, part)
            pairs = targets.pairs_in(part)
            picked[pairs] = raw[targets.rows[pairs], targets.tokens[pairs] - part.start]
            statistics.append(backend.softmax_statistics(raw, rule))
            if keeps and part.stop * len(hidden) <= KEPT_LOGITS:
                ctx.kept[part.start] = raw

        totals, entropies = torch.stack(statistics).unbind(1)  # each [slices, rows]
        total = totals.logsumexp(0)
        entropy = (totals.softmax(0) * (total - totals + entropies)).sum(0)
        ctx.save_for_backward(hidden, weight, bias, picked, total, entropy)
        ctx.backend, ctx.rule, ctx.targets, ctx.replacement = backend, rule, targets, replacement
        return rule(picked) - total[targets.rows], entropy

    @staticmethod
    def backward(ctx: Any, pair_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, picked, total, entropy = ctx.saved_tensors
        rule, targets, replacement = ctx.rule, ctx.targets, ctx.replacement
        # A logit with log-prob l gets exp(l) * (constant + slope * l), and a target's also its pair's gradient.
        row_grad = torch.zeros_like(total).index_add_(0, targets.rows, pair_grad)
        terms = torch.stack([total, -row_grad - entropy_grad * entropy, -entropy_grad])

        # At a likely target the two nearly cancel, so they are added in fp32.
        picked_grad = picked.float().clone()
        PORTABLE.softmax_gradient_(picked_grad[:, None], rule, terms[:, targets.rows])
        picked_grad = (picked_grad + pair_grad * rule.slope(rule(picked))).to(hidden.dtype)

        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        rows_grad = torch.empty_like(replacement.rows) if ctx.needs_input_grad[3] else None
        for part in _slices(hidden, weight):
            matrix = _slice_of(weight, part, replacement)
            raw = ctx.kept.pop(part.start) if part.start in ctx.kept else _raw_logits(hidden, matrix, bias, part)
            raw_grad = ctx.backend.softmax_gradient_(raw, rule, terms)
            pairs = targets.pairs_in(part)
            raw_grad[targets.rows[pairs], targets.tokens[pairs] - part.start] = picked_grad[pairs]
            if raw_grad.dtype == torch.float32:
                hidden_grad.addmm_(raw_grad, matrix)
            else:
                hidden_grad += raw_grad @ matrix
            if weight_grad is not None:
                torch.mm(raw_grad.T, hidden, out=weight_grad[part])
            if bias_grad is not None:
                bias_grad[part] = raw_grad.sum(0)
            if rows_grad is not None:
                own = replacement.within(part)
                rows_grad[own] = raw_grad[:, replacement.tokens[own] - part.start].T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, rows_grad, None, None, None, None


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    budget = CPU_LOGITS if hidden.is_cpu else ACCELERATOR_LOGITS
    width = max(1, budget // max(len(hidden), 1) // MIN_WIDTH) * MIN_WIDTH
    for start in range(0, len(weight), width):
        yield slice(start, min(start + width, len(weight)))


def _slice_of(weight: Tensor, part: slice, replacement: Replacement | None) -> Tensor:
    """Only a slice that has replaced rows is copied."""
    if replacement:
        own = replacement.within(part)
        if own.start < own.stop:
            return weight[part].index_copy(0, replacement.tokens[own] - part.start, replacement.rows[own])
    return weight[part]


def _raw_logits(hidden: Tensor, matrix: Tensor, bias: Tensor | None, part: slice) -> Tensor:
    return F.linear(hidden, matrix, None if bias is None else bias[part])
