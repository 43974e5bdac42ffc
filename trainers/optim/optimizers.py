"""The optimizers, over fp32 masters."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from trainers import kernels
from trainers.config.schema import OptimConfig
from trainers.models.base import Model

MOMENTS = ("exp_avg", "exp_avg_sq")


def tables_of(model: Model) -> set[str]:
    """The names of its trained embeddings."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return {name for name, parameter in model.named_weights() if id(parameter) in tables and parameter.requires_grad}


def make_optimizer(
    masters: Mapping[str, Tensor], tables: Collection[str], optim: OptimConfig, vectors: Collection[str] | None = None
) -> Any:
    """`vectors` get no weight decay. By default they are known by their shape."""
    vectors = [name for name, master in masters.items() if master.ndim <= 1] if vectors is None else vectors
    kinds = {name: "table" if name in tables else "vector" if name in vectors else "matrix" for name in masters}
    groups = [
        {
            "params": [master for name, master in masters.items() if kinds[name] == kind],
            "weight_decay": 0.0 if kind == "vector" else optim.weight_decay,
            "kind": kind,
        }
        for kind in sorted(set(kinds.values()))
    ]
    betas = (optim.betas[0], optim.betas[1])
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, optim.lr, betas, optim.eps, fused=True)
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(groups, optim.lr, betas, optim.eps)


def is_8bit(optimizer: Any) -> bool:
    return not isinstance(optimizer, torch.optim.AdamW)


def keep_exact(optimizer: Any, master: Tensor) -> None:
    """For embeddings, whose rows' gradients differ too much in size to share a block's scale."""
    if is_8bit(optimizer):
        optimizer.state[master] = {"step": 0, "state1": torch.zeros_like(master), "state2": torch.zeros_like(master)}


def begin(optimizer: Any, master: Tensor) -> None:
    """AdamW's state as its first step would make it, for pieces of a checkpoint to be copied into."""
    moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
    optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}


def step(optimizer: Any, lr: float, factor: float, copies: Mapping[Tensor, Tensor] | None = None) -> None:
    """Take a step on the gradient times `factor`. `copies` has, by master, what is to get its new value."""
    copies = copies or {}
    for group in optimizer.param_groups:
        group["lr"] = lr
    if is_8bit(optimizer):
        if factor != 1:
            torch._foreach_mul_([master.grad for group in optimizer.param_groups for master in group["params"]], factor)
        type(optimizer).step(optimizer)  # the instance's own may be DeepSpeed's way in here
        for master, copy in copies.items():
            copy.copy_(master)
        return
    for group in optimizer.param_groups:
        beta1, beta2 = group["betas"]
        settings = kernels.AdamSettings(lr, beta1, beta2, group["eps"], group["weight_decay"], factor)
        kernels.adamw([_adam_tensors(optimizer, master, copies.get(master)) for master in group["params"]], settings)


def _adam_tensors(optimizer: Any, master: Tensor, copy: Tensor | None) -> kernels.AdamTensors:
    """torch's AdamW only keeps the state, in the form that checkpoints and DeepSpeed know."""
    if not optimizer.state[master]:
        begin(optimizer, master)
    state = optimizer.state[master]
    assert master.grad is not None
    return kernels.AdamTensors(master.detach(), master.grad, state["exp_avg"], state["exp_avg_sq"], state["step"], copy)


def tensors_in(optimizer: Any) -> list[Tensor]:
    states = optimizer.state.values() if optimizer else ()
    return [value for state in states for value in state.values() if isinstance(value, Tensor)]


def state_of(optimizer: Any, master: Tensor) -> dict[str, Tensor]:
    """As tensors that share no memory with another parameter's, which the tables of 8-bit values do."""
    state = optimizer.state.get(master, {})
    return {kind: value.clone() if kind.startswith("qmap") else torch.as_tensor(value) for kind, value in state.items()}


def load_state(optimizer: Any, master: Tensor, tensors: dict[str, Tensor]) -> None:
    optimizer.state[master] = {
        kind: int(tensor) if tensor.dtype == torch.int64 else tensor.to(master.device, copy=True)
        for kind, tensor in tensors.items()
    }
