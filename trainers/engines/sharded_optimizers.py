"""The optimizers over one rank's masters, and their state on its way to a checkpoint and back.

State that can be resharded is stored by parameter, as if one optimizer had stepped the whole. Any other is stored as it
is, under the numbers of its rank and its master.
"""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.distributed.peers import Peers
from trainers.engines.shards import ShardMap
from trainers.engines.state import ReadState, StateItem, StatePart
from trainers.optim.base import Optimizer, OptimizerSpec, ParamKind, State, make_groups

SHARDED = ...  # In a template of an optimizer's state, it stands for a tensor that must be gathered.


class ShardedOptimizers:
    """The mesh has one optimizer for all of a rank's masters, and ZeRO one for each partition."""

    def __init__(
        self,
        spec: OptimizerSpec,
        param_kinds: Mapping[str, ParamKind],
        shards: ShardMap,
        world: Peers,
        device: torch.device,
    ) -> None:
        self._spec = spec
        self._param_kinds = param_kinds
        self._shards = shards
        self._world = world
        self._device = device
        self._optimizer_of: dict[Tensor, Optimizer] = {}  # By master.

    @property
    def masters(self) -> list[Tensor]:
        """This rank's masters as they were added. State that is stored by rank is numbered in this order."""
        return list(self._optimizer_of)

    def add(self, masters: Mapping[str, Tensor], names: Sequence[str]) -> Optimizer:
        """Build an optimizer that steps the parameters in `names`, together with those of the other ranks.

        Each master is keyed by the name of a parameter that it holds.
        """
        hidden = [name for name in names if self._param_kinds[name] is ParamKind.HIDDEN]
        transform_hidden = functools.partial(self._shards.transform_gradients, hidden)
        optimizer = self._spec.build(make_groups(masters, self._param_kinds), transform_hidden)
        self._optimizer_of |= dict.fromkeys(masters.values(), optimizer)
        return optimizer

    def of(self, master: Tensor) -> Optimizer:
        return self._optimizer_of[master]

    def state_tensors(self) -> list[Tensor]:
        optimizers = dict.fromkeys(self._optimizer_of.values())
        return [tensor for optimizer in optimizers for tensor in optimizer.state_tensors()]

    def _state_of(self, master: Tensor) -> State:
        return self.of(master).state.setdefault(master, {})

    # State that can be resharded

    def gather_by_parameter(self) -> Iterator[StateItem]:
        """Yield the state of each parameter, whole and on every rank."""
        templates = self._state_templates()
        for name in self._shards.shapes:
            state = self._gather_state(name, templates.get(self._param_kinds[name], {}))
            for kind, tensor in self._spec.serialize(state).items():
                yield kind, name, tensor

    def parts_of_shard(self, name: str) -> Iterator[StatePart]:
        """Yield this rank's part of a parameter's state. What is not elementwise goes with the first shard."""
        shard = self._shards.local[name]
        placement = self._shards.placement(name)
        state = self._state_of(shard.master)
        own = {key: value[shard.span] for key, value in state.items() if self._spec.is_elementwise(key, value)}
        # An optimizer may store a tensor under any key, so stand-ins show where the shards go.
        stand_ins = self._spec.serialize(state | {key: value.to("meta") for key, value in own.items()})
        for kind, tensor in self._spec.serialize(state | own).items():
            if stand_ins[kind].is_meta:
                yield StatePart(kind, name, tensor, placement)
            elif placement.offset == 0:
                yield StatePart(kind, name, tensor.clone())  # safetensors refuses one that two parameters share.

    def load_shard(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Take this rank's part of a parameter's stored state."""
        shard = self._shards.local[name]
        state = self._state_of(shard.master)
        for key, value in self._spec.deserialize(tensors, shard.master.device).items():
            if not self._spec.is_elementwise(key, value):
                state[key] = value
                continue
            if key not in state:
                state[key] = torch.zeros_like(shard.master)
            shard.write(state[key], value)

    def _state_templates(self) -> dict[ParamKind, State]:
        """Return for each kind of parameter its state, with SHARDED for each elementwise tensor. It is empty at first.

        The keys, and values such as the count of steps, are the same for all parameters of a kind. A rank that has no
        shard of one learns them here.
        """
        one_master_of = {self._param_kinds[name]: shard.master for name, shard in self._shards.local.items()}
        own = {kind: self._template_of(master) for kind, master in one_master_of.items()}

        self._world.barrier()  # The first rank may still be writing the last weight.
        templates: dict[ParamKind, State] = {}
        for of_rank in self._world.all_gather_object(own):
            templates |= {kind: template for kind, template in of_rank.items() if template}
        return templates

    def _template_of(self, master: Tensor) -> State:
        template: State = {}
        for key, value in self._state_of(master).items():
            if self._spec.is_elementwise(key, value):
                template[key] = SHARDED
            else:
                template[key] = value.cpu() if isinstance(value, Tensor) else value
        return template

    def _gather_state(self, name: str, template: State) -> State:
        """Return the state that the optimizer would have for the whole parameter."""
        state = copy.deepcopy(template)  # safetensors refuses a tensor that two parameters share.
        for key, value in template.items():
            if value is SHARDED:
                state[key] = self._shards.gather(name, functools.partial(self._state_tensor, key))
        return state

    def _state_tensor(self, key: Any, master: Tensor) -> Tensor:
        return self._state_of(master)[key]

    # State that cannot

    def gather_by_rank(self) -> Iterator[StateItem]:
        """Yield the state of every rank's masters, on every rank."""
        for rank, name, master in self._all_masters():
            own = {} if master is None else self._spec.serialize(self._state_of(master))
            for kind, tensor in self._world.broadcast_tensor_dict(rank, own, self._device).items():
                yield kind, name, tensor

    def parts_by_rank(self) -> Iterator[StatePart]:
        """Yield the state of this rank's masters."""
        for index, master in enumerate(self.masters):
            for kind, tensor in self._spec.serialize(self._state_of(master)).items():
                yield StatePart(kind, _name_by_rank(self._world.rank, index), tensor)

    def load_by_rank(self, read: ReadState) -> None:
        for _, name, master in self._all_masters():
            tensors = read(name)  # Every rank reads each, since the first may have to relay it.
            if tensors and master is not None:
                self.of(master).state[master] = self._spec.deserialize(tensors, master.device)

    def _all_masters(self) -> Iterator[tuple[int, str, Tensor | None]]:
        """Yield for each master of each rank: that rank, its name in a checkpoint, and the master if it is here."""
        masters = self.masters
        for rank, count in enumerate(self._world.all_gather_object(len(masters))):
            for index in range(count):
                master = masters[index] if rank == self._world.rank else None
                yield rank, _name_by_rank(rank, index), master


def _name_by_rank(rank: int, index: int) -> str:
    return f"<rank {rank}, shard {index}>"
