"""The optimizers, over fp32 masters."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.schema import OptimConfig


def make_optimizer(masters: Sequence[Tensor], embeddings: Collection[Tensor], optim: OptimConfig) -> Any:
    groups = [
        {"params": [master for master in masters if master.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (optim.betas[0], optim.betas[1])
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)
    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(groups, optim.lr, betas, optim.eps)
    for master in embeddings:
        # Their rows' gradients differ too much in size to share a block's scale. These moments stay in fp32.
        optimizer.state[master] = {"step": 0, "state1": torch.zeros_like(master), "state2": torch.zeros_like(master)}
    return optimizer


def state_of(optimizer: Any, master: Tensor) -> dict[str, Tensor]:
    """As tensors that share no memory with another parameter's, which the tables of 8-bit values do."""
    state = optimizer.state.get(master, {})
    return {kind: value.clone() if kind.startswith("qmap") else torch.as_tensor(value) for kind, value in state.items()}


def load_state(optimizer: Any, master: Tensor, tensors: dict[str, Tensor]) -> None:
    optimizer.state[master] = {
        kind: int(tensor) if tensor.dtype == torch.int64 else tensor.to(master.device, copy=True)
        for kind, tensor in tensors.items()
    }
