"""engine=ddp: a whole replica on each rank, and gradients summed once for each update.

torch's DistributedDataParallel is not used: it averages, and wants a backward pass from every rank.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError, RunError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.engines.base import Engine, Role, StateItem, Update
from trainers.engines.replica import Replica
from trainers.peers import Peers


class DDPEngine(Engine):
    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        super().__init__(config, device, peers, roles)
        models = {name: role.build() for name, role in roles.items()}  # before any cast, as they may share weights
        self._replicas = {name: Replica(model, self.dtype, config.optim) for name, model in models.items()}
        for name, role in roles.items():
            if role.trainable and not self._replicas[name].masters:
                raise ConfigError(f"There is nothing to train: every parameter of the {name} is frozen. Unfreeze some.")

    def update(self, update: Update, lr: float) -> dict[str, float]:
        replica = self._replicas[update.role]
        while True:
            totals = self._backward(replica, update)
            count = totals.get(update.divisor, 0.0) if update.divisor else 1.0
            if count == 0:
                return {}
            unscale = 1 / (count * replica.scale.value)
            if math.isfinite(norm := _norm(replica.gradients) * unscale):
                break
            if not math.isfinite(totals["loss"]):
                advice = "Use train.precision=bf16 or fp32" if self.precision == "fp16" else "Lower optim.lr"
                raise RunError(f"The loss is not finite. {advice}, or check the data, and run again.")
            if not replica.scale.back_off():
                raise RunError("The gradient is not finite. Lower optim.lr or the reward's scale, and run again.")
        replica.scale.succeed()
        limit = self.config.optim.max_grad_norm
        if (factor := unscale * (limit / norm if 0 < limit < norm else 1)) != 1:
            torch._foreach_mul_(replica.gradients, factor)
        replica.step(lr)
        self.peers.copy_from_first(tensor for _, tensor in replica.model.named_state())
        means = {name: value if name == update.divisor else value / count for name, value in totals.items()}
        return {"loss": 0.0, **means, "grad_norm": norm}

    def _backward(self, replica: Replica, update: Update) -> dict[str, float]:
        """Leaves the gradients summed over all ranks, and returns the loss and metrics likewise."""
        torch._foreach_zero_(replica.gradients)
        sums: dict[str, Tensor] = {}
        for pack in replica.model.split(update.samples, self.config.train.micro_tokens):
            loss, metrics = update.loss(replica.model(pack), pack)
            if loss.requires_grad:  # a user's module may have nothing to learn from some rows
                (loss * replica.scale.value).backward()
            for name, value in {"loss": loss, **metrics}.items():
                sums[name] = value.detach() + sums.get(name, 0)
            self.peers.beat()
        self.peers.wait()
        self.peers.sum_in_place(replica.gradients)
        return self.peers.total({name: value.item() for name, value in sums.items()})

    @torch.no_grad()
    def infer(self, role: str, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        model = self._replicas[role].model
        for pack in model.split(samples, self.config.train.micro_tokens):
            yield pack, model(pack)
            self.peers.beat()

    def whole_model(self, role: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self._replicas[role].model)

    def state(self, role: str) -> Iterator[StateItem]:
        return self._replicas[role].state()

    def load_state(self, role: str, read: Callable[[str], dict[str, Tensor]]) -> None:
        self._replicas[role].load_state(read)


def _norm(gradients: list[Tensor]) -> float:
    # Row by row: one long fp32 sum of squares loses its small terms.
    rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
    return rows.square().sum().sqrt().item()
