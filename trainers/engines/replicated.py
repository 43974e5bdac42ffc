"""A whole model on one device, with what it takes to train it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.data.pack import Pack
from trainers.devices import is_out_of_memory
from trainers.engines import unsharded
from trainers.engines.base import Engine, Loss, StateItem
from trainers.engines.parallel_model import UNFIT, Decide, ParallelModel, Read, add_up, squared_norm
from trainers.engines.reduction import Reduction
from trainers.models.base import Model
from trainers.models.causal_lm import PackedLM
from trainers.optim import optimizers

AGAIN = "<again>"  # among the sums of a backward pass: how many ranks have run out of memory and can use less


class ReplicatedModel(ParallelModel):
    """It computes in the engine's dtype. Its trained weights have fp32 masters, which collect their gradients."""

    def __init__(self, engine: Engine, model: Model) -> None:
        super().__init__(engine, model)
        parameters = self._parameters = dict(model.named_weights())
        masters = unsharded.fill(model, self.dtype)
        self._masters = {name: masters[name] for name in parameters if name in masters}
        self._copies = {m: parameters[name].data for name, m in self._masters.items() if m is not parameters[name]}
        for index, (name, master) in enumerate(self._masters.items()):
            master.grad = torch.zeros_like(master)  # kept: a rank with no samples must still sum it
            parameters[name].register_post_accumulate_grad_hook(functools.partial(self._collect, index, master))
        self._gradients = [master.grad for master in self._masters.values() if master.grad is not None]
        self._reduction = Reduction(self._gradients, self.peers)
        tables = optimizers.tables_of(model)
        for module in model.modules() if engine.device.is_cpu and isinstance(model, PackedLM) else ():
            if type(module) is torch.nn.Embedding:
                module.sparse = True  # or each pass would fill and add a gradient as large as the table
        self._optimizer = self._masters and optimizers.make_optimizer(self._masters, tables, self.config.optim)
        for name in tables:
            optimizers.keep_exact(self._optimizer, self._masters[name])

    def backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        """A pass that fails leaves a part of its gradient, which may be summed already. So all ranks start again."""
        while True:
            self._reduction = Reduction(self._gradients, self.peers)
            sums = self._try_backward(samples, loss)
            self._reduction.finish()
            if AGAIN not in (totals := self.peers.all_reduce_dict(sums)):
                return totals

    def _try_backward(self, samples: Sequence[Any], loss: Loss) -> dict[str, float]:
        torch._foreach_zero_(self._gradients)
        sums: dict[str, Tensor] = {}
        packs = list(self.model.split(samples, self.micro_tokens))
        # A user's module may give a parameter several gradients in one pass, so none is known to be complete.
        if overlaps := all(isinstance(pack, Pack) for pack in packs):
            packs.reverse()  # a full one comes last, and hides the most
        for pack in packs:
            try:
                self._pass(pack, loss, sums, is_last=overlaps and pack is packs[-1])
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                for parameter in (p for name, p in self.model.named_weights() if p is not self._masters.get(name)):
                    parameter.grad = None
                return {AGAIN if unsharded.shrink(self, pack) else UNFIT: 1.0}
            self.peers.heartbeat()
        return {name: value.item() for name, value in sums.items()}

    def _pass(self, pack: Any, loss: Loss, sums: dict[str, Tensor], is_last: bool) -> None:
        value, metrics = loss(self.model(pack), pack)
        if is_last:
            self._reduction.begin()
        if value.requires_grad:  # a user's module may have nothing to learn from some rows
            (value * self.scale.value).backward()
        add_up(sums, value, metrics)

    def _collect(self, index: int, master: Tensor, parameter: Tensor) -> None:
        if master is not parameter:  # summing packs in 16 bits would make the result depend on their number
            assert master.grad is not None and parameter.grad is not None
            master.grad.add_(parameter.grad)
            parameter.grad = None
        self._reduction.complete(index)

    def assign(self, name: str, value: Tensor) -> None:
        self._parameters[name].detach().copy_(value)

    def step(self, lr: float, decide: Decide) -> None:
        if (factor := decide(math.sqrt(squared_norm(self._gradients)))) is not None:
            optimizers.step(self._optimizer, lr, factor, self._copies)

    def infer(self, samples: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        return unsharded.infer(self, samples)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, master.detach()) for name, master in self._masters.items())

    def optimizer_state(self) -> Iterator[StateItem]:
        for name, master in self._masters.items():
            yield from ((kind, name, tensor) for kind, tensor in optimizers.state_of(self._optimizer, master).items())

    def load(self, read: Read) -> None:
        for name, master in self._masters.items():
            tensors = read(name)
            master.detach().copy_(tensors.pop("weight"))
            optimizers.load_state(self._optimizer, master, tensors)
        for master, copy in self._copies.items():
            copy.copy_(master)

    def resident_weights(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def resident_state(self) -> Iterable[Tensor]:
        return [*self._masters.values(), *self._gradients, *optimizers.tensors_in(self._optimizer)]
