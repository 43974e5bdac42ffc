"""A model that is whole on every rank, as are its gradients and its optimizer."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.data.pack import Pack
from trainers.devices import is_out_of_memory
from trainers.engines import unsharded
from trainers.engines.base import Engine, Loss
from trainers.engines.clipping import GradientClipper, squared_norm
from trainers.engines.parallel_model import DOES_NOT_FIT, LossSums, ParallelModel
from trainers.engines.reducer import GradientBuckets, GradientReducer
from trainers.engines.state import ReadState, StateItem
from trainers.models.base import Model
from trainers.models.causal_lm import PackedLM
from trainers.optim.base import Optimizer, OptimizerSpec, ParamKind, gradient_of, make_groups, refresh_copies

# A key among the totals of one try at `backward`: the number of ranks that ran out of memory, and can use less.
RETRY = "<retry>"
OPTIMIZER = "<optimizer>"  # A checkpoint has the optimizer's global state under this name, as if it were a parameter's.


class ReplicatedModel(ParallelModel):
    """The masters collect the gradients, in fp32. In fp32 a parameter is its own master."""

    _optimizer: Optimizer  # Only a model with something to train has one.

    def __init__(self, engine: Engine, model: Model, optimizer_spec: OptimizerSpec) -> None:
        super().__init__(engine, model, optimizer_spec)
        self._parameters = dict(model.named_weights())
        masters = unsharded.load_weights(model, self.dtype)
        self._masters = {name: masters[name] for name in self._parameters if name in masters}
        self._copies: dict[Tensor, Tensor] = {}  # By master: the 16-bit weight that the model computes with.
        self._buckets = GradientBuckets(list(self._masters.values()))
        for index, (name, master) in enumerate(self._masters.items()):
            parameter = self._parameters[name]
            if master is not parameter:
                self._copies[master] = parameter.data
            master.grad = self._buckets.gradients[index]  # It is kept, since a rank with no samples must still sum it.
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index, master))
        self._reducer = GradientReducer(self._buckets, self.peers)
        if self._masters:
            self._optimizer = optimizer_spec.build(make_groups(self._masters, self.param_kinds), self._transform_hidden)
        if engine.device.is_cpu and isinstance(model, PackedLM):
            _use_sparse_embedding_gradients(model)

    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        # A pass that runs out of memory leaves a part of its gradient, perhaps summed already. So all ranks retry.
        while True:
            self._reducer = GradientReducer(self._buckets, self.peers)
            sums = self._run_passes(samples, loss)
            self._reducer.finish()
            totals = self.peers.all_reduce_dict(sums)
            if RETRY not in totals:
                return totals

    def _run_passes(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        """Accumulate this rank's gradient from zero, and return its sums."""
        self._buckets.zero()
        sums = LossSums()
        packs = list(self.model.split(samples, self.micro_tokens))
        # A user's module may give a parameter several gradients in one pass, so none is known to be complete.
        overlaps_reduction = all(isinstance(pack, Pack) for pack in packs)
        if overlaps_reduction:
            packs.reverse()  # A full pack comes last, and hides the most communication.
        for pack in packs:
            try:
                self._pass(pack, loss, sums, starts_reduction=overlaps_reduction and pack is packs[-1])
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._drop_uncollected_gradients()
                can_retry = unsharded.halve_micro_tokens(self, pack)
                return {RETRY if can_retry else DOES_NOT_FIT: 1.0}
            self.peers.heartbeat()
        return sums.to_floats()

    def _pass(self, pack: Any, loss: Loss, sums: LossSums, starts_reduction: bool) -> None:
        """Run one pack forward and backward."""
        value, metrics = loss(self.model(pack), pack)
        sums.add(value, metrics)
        if starts_reduction:
            self._reducer.start()
        if value.requires_grad:  # A user's module may have nothing to learn from some rows.
            (value * self.loss_scale.value).backward()

    def _on_gradient(self, index: int, master: Tensor, parameter: Tensor) -> None:
        if master is not parameter:  # Summing packs in 16 bits would make the result depend on their number.
            gradient_of(master).add_(gradient_of(parameter))
            parameter.grad = None
        self._reducer.mark_ready(index)

    def _drop_uncollected_gradients(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self._masters.get(name):
                parameter.grad = None

    def step(self, lr: float, clipper: GradientClipper) -> None:
        grad_factor = clipper.grad_factor(math.sqrt(squared_norm(self._buckets.gradients)))
        if grad_factor is not None:
            self._optimizer.step(lr, grad_factor, self._copies)

    def _transform_hidden(self, function: Callable[[Tensor], Tensor]) -> None:
        for name, gradient in zip(self._masters, self._buckets.gradients, strict=True):
            if self.param_kinds[name] is ParamKind.HIDDEN:
                gradient.copy_(function(gradient))

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        return unsharded.infer(self, samples)

    def set_weight(self, name: str, whole: Tensor) -> None:
        self._parameters[name].detach().copy_(whole)

    def master_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, master.detach()) for name, master in self._masters.items())

    def optimizer_state(self) -> Iterator[StateItem]:
        for name, master in self._masters.items():
            state = self._optimizer.state.get(master, {})
            for kind, tensor in self.optimizer_spec.serialize(state).items():
                yield kind, name, tensor
        for kind, tensor in self._optimizer.global_state().items():
            yield kind, OPTIMIZER, tensor

    def load_state(self, read: ReadState) -> None:
        self._optimizer.load_global_state(read(OPTIMIZER))
        for name, master in self._masters.items():
            tensors = read(name)
            master.detach().copy_(tensors.pop("weight"))
            if tensors:  # There may be no state before a role's first update.
                self._optimizer.state[master] = self.optimizer_spec.deserialize(tensors, master.device)
        refresh_copies(self._copies)

    def resident_weights(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def resident_state(self) -> Iterable[Tensor]:
        if not self._masters:
            return []
        return [*self._masters.values(), *self._buckets.gradients, *self._optimizer.state_tensors()]


def _use_sparse_embedding_gradients(model: Model) -> None:
    """Spare each pass from filling and adding a gradient as large as the embedding."""
    for module in model.modules():
        if type(module) is torch.nn.Embedding:
            module.sparse = True
