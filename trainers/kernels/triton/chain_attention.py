"""A pack of one sequence needs only a causal mask, which torch's own FlashAttention kernel has."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention

from trainers.kernels.arguments import AttentionSpec, AttentionWindow, TreeMask


def serves(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> bool:
    """Return whether `attend` can take this call."""
    is_chain = mask.tree.positions[-1] == len(query) - 1
    is_plain = spec.window == AttentionWindow() and not spec.softcap and spec.sinks is None
    if not is_chain or not is_plain or query.dtype == torch.float32 or query.shape[2] != value.shape[2]:
        return False
    return has_flash_kernel(query, key, value)


def has_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether this build of torch has the kernel for this device and these shapes."""
    bias = None
    dropout = 0.0
    is_causal = enable_gqa = True
    call = attention.SDPAParams(_batch(query), _batch(key), _batch(value), bias, dropout, is_causal, enable_gqa)
    return attention.can_use_flash_attention(call)


def attend(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    # Left to choose, torch may take cuDNN, which builds a plan for each new length.
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        output = F.scaled_dot_product_attention(
            _batch(query), _batch(key), _batch(value), is_causal=True, scale=spec.scale, enable_gqa=True
        )
    return output.squeeze(0).transpose(0, 1)


def _batch(states: Tensor) -> Tensor:
    """Turn [tokens, heads, width] into [1, heads, tokens, width]."""
    return states.transpose(0, 1).unsqueeze(0)
