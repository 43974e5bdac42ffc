"""What the built-in engines share: each holds every role's model in its own way, and updates it by the same rules."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Engine, Loss, Role, StateItem, Update
from trainers.engines.offload import HostBuffers
from trainers.models.base import Model
from trainers.optim.loss_scale import LossScale
from trainers.planning.fit import remedies

LOSS = "<loss>"  # stands for a parameter's name in the state of the loss scale
UNFIT = "<unfit>"  # among the sums of a backward pass: how many ranks had a sample that does not fit

Read = Callable[[str], dict[str, Tensor]]
# From the norm of the summed gradient to the factor to multiply it by. With None there is no step.
Decide = Callable[[float], float | None]


class ParallelModel(ABC):
    """One role's model, laid out. Every rank makes each call."""

    def __init__(self, engine: Engine, model: Model) -> None:
        self.config, self.peers, self.dtype, self.place = (
            engine.config,
            engine.peers,
            engine.dtype,
            engine.device.torch_device,
        )
        self.model, self.scale = model, LossScale.of(engine.dtype)
        self.micro_tokens = self.config.train.micro_tokens

    @abstractmethod
    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        """Compute the gradient of the scaled loss. Returns the loss and its metrics, summed over all ranks."""

    @abstractmethod
    def step(self, lr: float, decide: Decide) -> None:
        """Use the gradient up."""

    @abstractmethod
    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]: ...

    def whole(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(self.model)

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]: ...

    def gathered(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Those weights as it computes with them, whole, and a few at a time."""
        parameters = dict(self.model.named_weights())
        return ((name, parameters[name].detach()) for name in names)

    @abstractmethod
    def assign(self, name: str, whole: Tensor) -> None:
        """Set what this rank computes with, of any parameter, trained or not."""

    @abstractmethod
    def optimizer_state(self) -> Iterator[StateItem]: ...

    @abstractmethod
    def load(self, read: Read) -> None:
        """The weights and the optimizer's state."""

    @abstractmethod
    def resident_weights(self) -> Iterable[Tensor]:
        """What this rank keeps to compute with."""

    @abstractmethod
    def resident_state(self) -> Iterable[Tensor]:
        """What it keeps only to train."""


class ParallelEngine(Engine):
    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        super().__init__(config, device, peers, roles)
        models = {name: role.build() for name, role in roles.items()}  # before any cast, as they may share weights
        for name, role in roles.items():
            if role.trainable and not any(parameter.requires_grad for parameter in models[name].parameters()):
                raise ConfigError(f"There is nothing to train: every parameter of the {name} is frozen. Unfreeze some.")
        self._host_buffers = HostBuffers(device)
        self.models: dict[str, ParallelModel] = {}
        for name, role in roles.items():
            peers.barrier()  # ranks read their files at their own pace, and the next may start with a collective
            self.models[name] = self.parallelize(models.pop(name), role.trainable)
        peers.barrier()

    @abstractmethod
    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel: ...

    def update(self, update: Update, lr: float) -> dict[str, float]:
        holder, scale = self.models[update.role], self.models[update.role].scale.value
        self.may_have_stepped = False
        while True:
            totals = holder.backward(update.samples, update.loss)
            if totals.pop(UNFIT, 0):
                self.skip(update.role, "one sequence does not fit a device's memory", f"Try {remedies(self.config)}.")
                return {}
            count = totals.get(update.divisor, 0.0) if update.divisor else 1.0
            clip = _Clip(count * holder.scale.value, self.config.optim.max_grad_norm)
            self.may_have_stepped = True
            holder.step(lr, clip)
            if count == 0:
                return {}
            if math.isfinite(clip.norm):
                break
            is_loss_finite = math.isfinite(totals.get("loss", 0.0))
            if not (is_loss_finite and holder.scale.back_off()):
                holder.scale.value = scale
                fix = "Use train.precision=bf16 or fp32" if self.precision == "fp16" else "Lower optim.lr"
                what = "gradient" if is_loss_finite else "loss"
                advice = f"{fix}, or check the data and the reward's scale."
                self.skip(update.role, f"the {what} is not finite", advice, is_finite=False)
                return {}
        self._skipped_in_a_row[update.role] = 0
        holder.scale.succeed()
        self.peers.world.broadcast(0, (tensor for _, tensor in holder.model.named_state()))
        means = {name: value if name == update.divisor else value / count for name, value in totals.items()}
        return {"loss": 0.0, **means, "grad_norm": clip.norm}

    def trial(self, update: Update) -> dict[str, float] | None:
        holder, norms = self.models[update.role], list[float]()
        scale = holder.scale.value, holder.scale.good_updates
        buffers = [(tensor, tensor.clone()) for _, tensor in holder.model.named_state()]
        try:
            while True:
                totals = holder.backward(update.samples, update.loss)
                if totals.get(UNFIT):
                    return None
                norms[:] = [math.inf]  # It stays so if the holder itself finds the gradient not finite.
                holder.step(0.0, norms.append)  # With no factor in return, it only clears the gradient.
                count = totals.get(update.divisor, 0.0) if update.divisor else 1.0
                loss = totals.get("loss", 0.0) / (count or 1)
                if math.isfinite(norms[-1]) or not (math.isfinite(loss) and holder.scale.back_off()):
                    return {"loss": loss, "grad_norm": norms[-1] / (count or 1) / holder.scale.value}
        finally:
            holder.scale.value, holder.scale.good_updates = scale
            for tensor, before in buffers:
                tensor.copy_(before)

    @torch.no_grad()
    def infer(self, role: str, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        yield from self.models[role].infer(samples)

    def whole_model(self, role: str) -> contextlib.AbstractContextManager[Any]:
        return self.models[role].whole()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[Any]:
        with self.fetching_weights(), self.whole_model(ACTOR) as model:
            yield model

    @contextlib.contextmanager
    def fetching_weights(self) -> Iterator[Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]]:
        models = self.models.values() if self.config.rollout.offload else ()
        idle = [tensor for holder in models for tensor in (*holder.resident_weights(), *holder.resident_state())]
        with self._host_buffers.offload(idle, but=self.models[ACTOR].resident_weights()):
            yield self.models[ACTOR].gathered

    def structure(self, role: str) -> Any:
        return self.models[role].model

    def weights(self, role: str) -> Iterator[tuple[str, Tensor]]:
        return self.models[role].weights()

    def state(self, role: str) -> Iterator[StateItem]:
        holder = self.models[role]
        if not self.roles[role].trainable:
            yield from (("weight", name, tensor) for name, tensor in holder.gathered(self._frozen_names(role)))
            return
        yield from (("weight", name, tensor) for name, tensor in holder.weights())
        yield from holder.optimizer_state()
        yield from (("buffer", name, tensor) for name, tensor in holder.model.named_state())
        yield from ((kind, LOSS, tensor) for kind, tensor in holder.scale.state().items())

    def load_state(self, role: str, read: Read) -> None:
        holder = self.models[role]
        if not self.roles[role].trainable:
            for name in self._frozen_names(role):
                holder.assign(name, read(name)["weight"])
            return
        holder.load(read)
        for name, tensor in holder.model.named_state():
            tensor.copy_(read(name)["buffer"])
        holder.scale.load_state(read(LOSS))

    def _frozen_names(self, role: str) -> list[str]:
        trained = {name for name, parameter in self.models[ACTOR].model.named_weights() if parameter.requires_grad}
        return [name for name, _ in self.models[role].model.named_weights() if name in trained]


class _Clip:
    def __init__(self, divisor: float, limit: float) -> None:
        self._divisor, self._limit = divisor, limit
        self.norm = math.inf  # it stays so if the holder itself has found the gradient not finite

    def __call__(self, summed_norm: float) -> float | None:
        if not (self._divisor and math.isfinite(summed_norm)):
            return None
        self.norm = summed_norm / self._divisor
        return (self._limit / self.norm if 0 < self._limit < self.norm else 1) / self._divisor


def add_up(sums: dict[str, Tensor], loss: Tensor, metrics: Mapping[str, Tensor]) -> None:
    for name, value in {"loss": loss, **metrics}.items():
        sums[name] = value.detach() + sums.get(name, 0)


def squared_norm(tensors: Iterable[Tensor]) -> float:
    # Row by row: one long fp32 sum of squares loses its small terms.
    rows = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return torch.cat(rows).square().sum().item() if rows else 0.0
