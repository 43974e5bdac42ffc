"""Our attention function, registered with transformers.

A model is called with the extra argument `attend=`, which each of its layers passes on to the function here. So the
caller decides which tokens see each other: those of a pack in training, and those in the KV cache in decoding.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trainers.kernels import AttentionSpec, AttentionWindow

NAME = "hydra_trainers"  # for `set_attn_implementation`


class Attend(Protocol):
    """Computes one layer's attention. Layers call it in order, once each."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, /) -> Tensor:
        """All tensors are [tokens, heads, width]. Keys and values may have fewer heads."""


def _window_in_place_of_mask(
    *, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> AttentionWindow:
    """Return the window of the mask that a model asks for. Some families state their windows nowhere else."""
    if use_vmap:
        raise NotImplementedError("the model adds a mask of its own")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return AttentionWindow(chunk=local_size)
    return AttentionWindow(sliding=local_size)


def _attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AttentionWindow | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Take states of [1, heads, tokens, width], and return [1, tokens, heads, width] and no attention weights."""
    if isinstance(attention_mask, Tensor):
        raise NotImplementedError("the model builds its own mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = attention_mask or AttentionWindow(sliding=sliding_window)
    spec = AttentionSpec(scale, window, softcap, sinks=s_aux)
    output = attend(_tokens_first(query), _tokens_first(key), _tokens_first(value), spec)
    return output.unsqueeze(0), None


def _tokens_first(states: Tensor) -> Tensor:
    return states.squeeze(0).transpose(0, 1)


AttentionInterface.register(NAME, _attention_forward)
AttentionMaskInterface.register(NAME, _window_in_place_of_mask)
