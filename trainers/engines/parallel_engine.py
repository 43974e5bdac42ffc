"""What the built-in engines share: the rules of an update, and what a checkpoint holds."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.balancing import ExpertBalance
from trainers.engines.base import ACTOR, Engine, FetchWeights, Role, StateSize, Update
from trainers.engines.clipping import GradientClipper
from trainers.engines.offload import HostBuffers
from trainers.engines.parallel_model import DOES_NOT_FIT, ParallelModel
from trainers.engines.state import ReadState, StateItem, StatePart, own_share
from trainers.models.base import Model
from trainers.models.lora.layers import adapter_off
from trainers.optim.choice import choose_optimizer
from trainers.planning.fit import remedies
from trainers.planning.run_setup import FP32

LOSS_SCALE = "<loss>"  # A checkpoint has the loss scale under this name, as if it were a parameter's.


@dataclass(frozen=True)
class _Outcome:
    """What the passes of an update have found, the same on every rank."""

    totals: dict[str, float]  # The loss and its metrics, summed over packs and ranks.
    count: float  # What divides them.
    grad_norm: float

    @property
    def is_loss_finite(self) -> bool:
        return math.isfinite(self.totals.get("loss", 0.0))


class ParallelEngine(Engine):
    """An engine that keeps each role in a `ParallelModel`."""

    def __init__(self, config: Config, device: Device, peers: Peers, roles: Mapping[str, Role]) -> None:
        super().__init__(config, device, peers, roles)
        self.optimizer_spec = choose_optimizer(config, device)
        if not self.optimizer_spec.state_is_reshardable:
            self.layout = self.describe_layout()
        self._host_buffers = HostBuffers(device)

        if config.engine.shards_weights and ACTOR in roles:
            # Roles cannot share shards. So the actor, with its adapter off, stands in for one that is only its base.
            roles = {name: role for name, role in roles.items() if role.is_saved or not role.is_actors_base}
        # All are built before any is cast, since they may share weights.
        built = {name: role.build() for name, role in roles.items()}
        for name, role in roles.items():
            if role.trainable and not any(parameter.requires_grad for parameter in built[name].parameters()):
                raise ConfigError(f"There is nothing to train: every parameter of the {name} is frozen. Unfreeze some.")
        self.models: dict[str, ParallelModel] = {}
        for name, role in roles.items():
            peers.barrier()  # Ranks read their files at their own pace, and the next role may start with a collective.
            self.models[name] = self.parallelize(built.pop(name), role.trainable)
        peers.barrier()
        self._balance = ExpertBalance.of(self.models[ACTOR]) if ACTOR in roles else None

    @abstractmethod
    def parallelize(self, model: Model, is_trained: bool) -> ParallelModel:
        """Lay the model out over the ranks, and give it its initial weights."""

    @abstractmethod
    def describe_layout(self) -> str:
        """Return what decides how an optimizer's state is cut. Checkpoints store this text, so it must not change."""

    def update(self, update: Update, lr: float) -> dict[str, float]:
        model = self.models[update.role]
        initial_scale = model.loss_scale.value
        self.may_have_stepped = False
        balance = self._balance if update.role == ACTOR else None
        with balance.during_update(update.samples) if balance else contextlib.nullcontext():
            outcome = self._backward_and_step(update, lr)
        if outcome is None:
            self.skip(update.role, "one sequence does not fit a device's memory", f"Try {remedies(self.config)}.")
            return {}
        if outcome.count == 0:
            return {}
        if not math.isfinite(outcome.grad_norm):
            model.loss_scale.value = initial_scale  # No lower scale has helped.
            self._skip_not_finite(update.role, "gradient" if outcome.is_loss_finite else "loss")
            return {}

        self._skipped_in_a_row[update.role] = 0
        model.loss_scale.record_success()
        self.peers.world.broadcast(0, (buffer for _, buffer in model.model.named_state()))
        metrics = {"loss": 0.0}
        for name, total in outcome.totals.items():
            metrics[name] = total if name == update.divisor else total / outcome.count
        metrics["grad_norm"] = outcome.grad_norm
        if balance:
            metrics |= balance.metrics()
        return metrics

    def trial(self, update: Update) -> dict[str, float] | None:
        model = self.models[update.role]
        saved_scale = replace(model.loss_scale)
        saved_buffers = [(buffer, buffer.clone()) for _, buffer in model.model.named_state()]
        try:
            outcome = self._backward_and_step(update, lr=0.0, is_trial=True)
        finally:
            model.loss_scale = saved_scale
            for buffer, saved in saved_buffers:
                buffer.copy_(saved)
        if outcome is None:
            return None
        return {"loss": outcome.totals.get("loss", 0.0) / (outcome.count or 1), "grad_norm": outcome.grad_norm}

    def _backward_and_step(self, update: Update, lr: float, is_trial: bool = False) -> _Outcome | None:
        """Compute the gradient, and step if it is finite. An overflow in fp16 is tried again at a lower scale.

        Return None if a sample does not fit the memory of some rank.
        """
        model = self.models[update.role]
        while True:
            totals = model.backward(update.samples, update.loss)
            if DOES_NOT_FIT in totals:
                return None
            count = totals.get(update.divisor, 0.0) if update.divisor else 1.0
            clipper = GradientClipper(
                divisor=(count or 1) * model.loss_scale.value,
                max_norm=self.config.optim.max_grad_norm,
                allows_step=count != 0 and not is_trial,
            )
            self.may_have_stepped |= clipper.allows_step
            model.step(lr, clipper)

            outcome = _Outcome(totals, count, clipper.norm)
            has_overflowed = count != 0 and outcome.is_loss_finite and not math.isfinite(outcome.grad_norm)
            if not (has_overflowed and model.loss_scale.back_off()):
                return outcome

    def _skip_not_finite(self, role: str, what: str) -> None:
        fix = "Use train.precision=bf16 or fp32" if self.precision == "fp16" else "Lower optim.lr"
        advice = f"{fix}, or check the data and the reward's scale."
        self.skip(role, f"the {what} is not finite", advice, is_finite=False)

    @torch.no_grad()
    def infer(self, role: str, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        if role in self.models:
            yield from self.models[role].infer(samples)
            return
        actor = self.models[ACTOR]
        assert self.roles[role].is_actors_base
        with adapter_off(actor.running):
            yield from actor.infer(samples)

    def whole_model(self, role: str) -> contextlib.AbstractContextManager[Any]:
        return self.models[role].whole_model()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[Any]:
        with self._offloading_idle_tensors(), self.whole_model(ACTOR) as model:
            yield model

    @contextlib.contextmanager
    def fetching_weights(self) -> Iterator[FetchWeights]:
        with self._offloading_idle_tensors():
            yield self.models[ACTOR].gather_weights

    def _offloading_idle_tensors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which, with rollout.offload, only the actor's weights are on the device."""
        if not self.config.rollout.offload:
            return contextlib.nullcontext()
        tensors: list[Tensor] = []
        for model in self.models.values():
            tensors.extend(model.resident_weights())
            tensors.extend(model.resident_state())
        return self._host_buffers.offload(tensors, keep=self.models[ACTOR].resident_weights())

    def structure(self, role: str) -> Any:
        return self.models[role].model

    def weights(self, role: str) -> Iterator[tuple[str, Tensor]]:
        return self.models[role].master_weights()

    def state(self, role: str) -> Iterator[StateItem]:
        model = self.models[role]
        if not self.roles[role].trainable:
            for name, weight in model.gather_weights(self._names_trained_in_actor(role)):
                yield "weight", name, weight
            return
        yield from model.trained_state()
        yield from _unsharded_state(model)

    def state_parts(self, role: str) -> Iterator[StatePart]:
        world = self.peers.world
        if not self.roles[role].trainable:
            yield from own_share(self.state(role), world.rank, world.size)
            return
        yield from self.models[role].trained_parts()
        yield from own_share(_unsharded_state(self.models[role]), world.rank, world.size)

    def state_size(self) -> StateSize:
        actor_bytes = FP32 * sum(self.models[ACTOR].trained_elements.values())
        size = 0.0
        for name, role in self.roles.items():
            if role.is_saved and role.trainable:
                elements = sum(self.models[name].trained_elements.values())
                size += elements * (FP32 + self.config.optim.needs.state_bytes)
            elif role.is_saved:
                size += actor_bytes * self.dtype.itemsize / FP32
        return StateSize(size, actor_bytes)

    def load_state(self, role: str, read: ReadState) -> None:
        if role not in self.models:  # The actor's base stands in for it.
            return
        model = self.models[role]
        if not self.roles[role].trainable:
            for name in self._names_trained_in_actor(role):
                model.set_weight(name, read(name)["weight"])
            return
        model.load_state(read)
        for name, buffer in model.model.named_state():
            buffer.copy_(read(name)["buffer"])
        model.loss_scale.load_state(read(LOSS_SCALE))

    def _names_trained_in_actor(self, role: str) -> list[str]:
        """Return the names of the role's weights that the actor trains. A checkpoint needs no others of a reference."""
        trained = {name for name, parameter in self.models[ACTOR].model.named_weights() if parameter.requires_grad}
        return [name for name, _ in self.models[role].model.named_weights() if name in trained]


def _unsharded_state(model: ParallelModel) -> Iterator[StateItem]:
    """Yield what every rank has of a trained model beside its parameters."""
    for name, buffer in model.model.named_state():
        yield "buffer", name, buffer
    for kind, tensor in model.loss_scale.state().items():
        yield kind, LOSS_SCALE, tensor
