"""engine=ddp: a whole replica on each rank, and gradients summed once for each update.

torch's DistributedDataParallel is not used: it averages, and wants a backward pass from every rank.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import RunError
from trainers.config.schema import Config, OptimConfig
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.devices import Device
from trainers.engines.base import Engine, Role, StateItem, Update
from trainers.models.causal_lm import CausalLM
from trainers.peers import Peers


class Replica:
    """A model that computes in `dtype`. If it is trained, it has fp32 masters, which collect its gradients."""

    def __init__(self, role: Role, dtype: torch.dtype, optim: OptimConfig) -> None:
        self.model = role.build().requires_grad_(role.trainable)
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, parameter in self.model.named_weights():
            master: Tensor = parameter
            if dtype != parameter.dtype and not self.model.needs_fp32(name):
                master = parameter.data
                parameter.data = master.to(dtype)
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
                    self._copies.append((parameter.data, master))
            if parameter.requires_grad:
                master.grad = torch.zeros_like(master)  # kept: a rank with no samples must still sum it
                self.masters[name] = master
        if self.masters:
            self.optimizer = _adamw(list(self.masters.values()), optim)

    def refresh(self) -> None:
        for copy, master in self._copies:
            copy.copy_(master)


class DDPEngine(Engine):
    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        super().__init__(config, device, peers, roles)
        self._replicas = {name: Replica(role, self.dtype, config.optim) for name, role in roles.items()}

    def update(self, update: Update, lr: float) -> dict[str, float]:
        replica = self._replicas[update.role]
        metrics = self._backward(replica.model, update)
        self.peers.wait()
        gradients = [master.grad for master in replica.masters.values() if master.grad is not None]
        self.peers.sum_in_place(gradients)
        norm = _clip(gradients, self.config.optim.max_grad_norm)
        for group in replica.optimizer.param_groups:
            group["lr"] = lr
        replica.optimizer.step()
        replica.optimizer.zero_grad(set_to_none=False)
        replica.refresh()
        return {"loss": 0.0, **self.peers.total(metrics), "grad_norm": norm}

    def _backward(self, model: CausalLM, update: Update) -> dict[str, float]:
        sums: dict[str, Tensor] = {}
        for pack in model.split(update.samples, self.config.train.micro_tokens):
            loss, metrics = update.loss(model(pack), pack)
            loss.backward()
            for name, value in {"loss": loss, **metrics}.items():
                sums[name] = value.detach() + sums.get(name, 0)
            self.peers.beat()
        return {name: value.item() for name, value in sums.items()}

    @torch.no_grad()
    def infer(self, role: str, samples: Sequence[Sample]) -> Iterator[tuple[Pack, Any]]:
        model = self._replicas[role].model
        for pack in model.split(samples, self.config.train.micro_tokens):
            yield pack, model(pack)
            self.peers.beat()

    def whole_model(self, role: str) -> contextlib.AbstractContextManager[CausalLM]:
        return contextlib.nullcontext(self._replicas[role].model)

    def state(self, role: str) -> Iterator[StateItem]:
        replica = self._replicas[role]
        for name, master in replica.masters.items():
            for kind, tensor in {"weight": master, **replica.optimizer.state.get(master, {})}.items():
                yield kind, name, tensor.detach()

    def load_state(self, role: str, read: Callable[[str], dict[str, Tensor]]) -> None:
        replica = self._replicas[role]
        for name, master in replica.masters.items():
            tensors = read(name)
            master.detach().copy_(tensors.pop("weight"))
            replica.optimizer.state[master] = {k: v.to(master.device, copy=True) for k, v in tensors.items()}
        replica.refresh()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Summing packs in bf16 would make the result depend on their number."""
    assert master.grad is not None and parameter.grad is not None
    master.grad.add_(parameter.grad)
    parameter.grad = None


def _adamw(masters: list[Tensor], optim: OptimConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": [master for master in masters if master.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, optim.lr, (optim.betas[0], optim.betas[1]), optim.eps, fused=True)


def _clip(gradients: list[Tensor], limit: float) -> float:
    """Returns the norm before clipping."""
    # Row by row: one long fp32 sum of squares loses its small terms.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    norm = rows.square().sum().sqrt().item()
    if not math.isfinite(norm):
        raise RunError("The gradient is not finite. Lower optim.lr or the reward's scale, and run again.")
    if 0 < limit < norm:
        for gradient in gradients:
            gradient.mul_(limit / norm)
    return norm
