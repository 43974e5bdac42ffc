"""Our attention function in a stock transformers model.

The model is called with `attend=`, which every layer passes on to the function registered here. Windows
come from the mask that the model asks for, since some families state them nowhere else.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trainers.kernels import AttentionSpec, AttentionWindow

NAME = "hydra_trainers"


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        """All tensors are [tokens, heads, width]; keys and values may have fewer heads."""


def _describe_mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> AttentionWindow:
    if use_vmap:
        raise NotImplementedError("the model adds a mask of its own")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return AttentionWindow(chunk=local_size)
    return AttentionWindow(sliding=local_size)


def _attention(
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
    if isinstance(attention_mask, Tensor):
        raise NotImplementedError("the model builds its own mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionSpec(scale, attention_mask or AttentionWindow(sliding=sliding_window), softcap, s_aux)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, layer).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _describe_mask)
