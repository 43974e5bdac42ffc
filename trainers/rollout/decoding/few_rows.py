"""Products that suit decoding, in place of those of a model's linear layers and experts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_linear, grouped_mm_experts_forward

from trainers import kernels
from trainers.models.head import Head
from trainers.models.patching import has_replaced_forward, replace_forward, with_globals

MOST_ROWS_PER_EXPERT = 64  # With more on average, as in a prefill, torch's grouped product is the faster.


@contextlib.contextmanager
def few_row_layers(model: torch.nn.Module) -> Iterator[None]:
    """Within it, the model's linear layers and experts have no gradient."""
    with contextlib.ExitStack() as replacements:
        for module in model.modules():
            forward = None if has_replaced_forward(module) else _few_row_forward(module)
            if forward:
                replacements.enter_context(replace_forward(module, forward))
        yield


def _few_row_forward(module: Any) -> Callable[..., Tensor] | None:
    if type(module) in (torch.nn.Linear, Head):
        return kernels.few_row_linear(module.weight, module.bias)
    is_grouped = hasattr(module, "has_gate") and module.config._experts_implementation in ("auto", "grouped_mm")
    if is_grouped and not module.down_proj.is_cpu:  # A CPU waits for no host, and keeps torch's product.
        return functools.partial(_experts_forward, module)
    return None


def _experts_forward(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    has_few_rows = choices.numel() <= MOST_ROWS_PER_EXPERT * experts.num_experts
    forward = _with_our_product if has_few_rows else grouped_mm_experts_forward
    return forward(experts, hidden, choices, weights)


def _grouped_product(rows: Tensor, matrices: Tensor, offs: Tensor) -> Tensor:
    return kernels.grouped_product(rows, matrices, ends=offs)


_our_linear = with_globals(_grouped_linear, {"_grouped_mm": _grouped_product})
_with_our_product = with_globals(grouped_mm_experts_forward, {"_grouped_linear": _our_linear})
