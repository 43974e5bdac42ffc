"""Attention over keys that have been gathered, with scores in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainers.kernels.arguments import AttentionSpec, soft_cap


def needs_whole_scores(spec: AttentionSpec) -> bool:
    """Return whether the layer asks for more than SDPA has."""
    return spec.softcap is not None or spec.sinks is not None


def attend(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, spec: AttentionSpec) -> Tensor:
    """Attend with tensors of [batch, heads, tokens, width]. `allowed` is boolean, or None for a causal mask.

    Ascend takes its fused kernel for such masks alone, and never for a bias.
    """
    dtype = query.dtype
    if query.is_cpu or needs_whole_scores(spec):  # On a CPU, SDPA is also faster in fp32 than in 16 bits.
        query, key, value = query.float(), key.float(), value.float()
    group = query.shape[1] // key.shape[1]
    if group > 1:  # Grouped heads can send SDPA to its slowest kernel.
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if not needs_whole_scores(spec):
        output = F.scaled_dot_product_attention(query, key, value, allowed, is_causal=allowed is None, scale=spec.scale)
        return output.to(dtype)

    assert allowed is not None
    scores = soft_cap(query @ key.mT * spec.scale, spec.softcap)  # [batch, heads, queries, keys]
    scores = scores.masked_fill(~allowed, -torch.inf)
    if spec.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = spec.sinks.float().view(scores.shape[1], -1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    return (weights @ value).to(dtype)
