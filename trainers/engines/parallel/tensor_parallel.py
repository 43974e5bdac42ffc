"""Tensor and sequence parallelism over a stock model's layers, by the plan in its own config.

The embedding and the head stay whole on each of a tensor's ranks. So does whatever the plan does not name.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainers.config.errors import ConfigError
from trainers.data.pack import Pack
from trainers.models.causal_lm import PackedLM

TOKENS = Shard(1)
PER_HEAD = "replicated_with_grad_allreduce"  # whole, but applied to this rank's heads alone


class TensorParallel:
    def __init__(self, model: PackedLM, layers: Sequence[Any], mesh: DeviceMesh, splits_tokens: bool) -> None:
        self._mesh, self._splits_tokens = mesh, splits_tokens
        self._between = TOKENS if splits_tokens else Replicate()  # how hidden states lie outside the split blocks
        config = model.hf_model.config.get_text_config()
        plan = {key.removeprefix("layers.*."): style for key, style in (config.base_model_tp_plan or {}).items()}
        self._plan = {path: style for path, style in plan.items() if path.count(".") == 1 and "experts" not in path}
        if not self._plan or set(self._plan.values()) - {"colwise", "rowwise", PER_HEAD}:
            raise _unfit(config.model_type)
        self._kind = config.model_type
        self._partial: set[torch.nn.Module] = set()  # whose whole parameters get a part of their gradient on each rank
        if splits_tokens:
            layers[0].register_forward_pre_hook(functools.partial(_on_hidden, self._scatter), with_kwargs=True)
            layers[-1].register_forward_hook(lambda _, __, hidden: self._as_whole(hidden).to_local())

    def split(self, layer: torch.nn.Module) -> None:
        modules = dict(layer.named_modules())
        for name in dict.fromkeys(path.partition(".")[0] for path in self._plan):
            block = modules.get(name)
            children = {
                path.partition(".")[2]: style for path, style in self._plan.items() if path.startswith(f"{name}.")
            }
            if block is None or not any(child in block._modules for child in children):
                continue  # as where a mixture of experts stands in for the dense block
            if any(
                p.partition(".")[0] not in children.keys() & block._modules.keys() for p, _ in block.named_parameters()
            ):
                raise _unfit(self._kind)
            for child, module in block.named_children():
                if children.get(child) == PER_HEAD:
                    self._partial |= set(module.modules())
                elif child in children:
                    style = (
                        ColwiseParallel()
                        if children[child] == "colwise"
                        else RowwiseParallel(output_layouts=self._between)
                    )
                    parallelize_module(module, self._mesh, style, src_data_rank=None)
            block.register_forward_pre_hook(functools.partial(_on_hidden, self._as_whole), with_kwargs=True)
        if self._splits_tokens:
            self._partial |= {
                m for m in layer.modules() if not any(isinstance(p, DTensor) for p in m.parameters(False))
            }

    def complete(self, module: torch.nn.Module, gradient: Tensor) -> None:
        """The gradient of a parameter that is whole on each rank. Equal ones are averaged, so that none drifts."""
        dist.all_reduce(gradient, group=self._mesh.get_group())
        if module not in self._partial:
            gradient /= self._mesh.size()

    def padded(self, pack: Pack) -> Pack:
        """With a sequence of its own, where the tokens would not divide among the ranks."""
        tree, size = pack.tree, len(pack.tree.tokens)
        if not (extra := -size % self._mesh.size() if self._splits_tokens else 0):
            return pack
        added = {"tokens": np.zeros(extra, int), "positions": np.arange(extra), "ends": np.full(extra, size + extra)}
        longer = {name: np.append(getattr(tree, name), more) for name, more in added.items()}
        return dataclasses.replace(pack, tree=dataclasses.replace(tree, **longer))  # type: ignore[arg-type]

    def _scatter(self, hidden: Tensor) -> Tensor:
        return (
            DTensor.from_local(hidden, self._mesh, [Replicate()], run_check=False)
            .redistribute(placements=[TOKENS])
            .to_local()
        )

    def _as_whole(self, hidden: Tensor) -> DTensor:
        """One DTensor for all of a block's projections, so that their gradients are reduced once."""
        return DTensor.from_local(hidden, self._mesh, [self._between], run_check=False).redistribute(
            placements=[Replicate()]
        )


def _on_hidden(change: Any, _: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if arguments:
        return (change(arguments[0]), *arguments[1:]), options
    return arguments, options | {"hidden_states": change(options["hidden_states"])}


def _unfit(kind: str) -> ConfigError:
    return ConfigError(
        f"engine.tp cannot split the layers of a {kind} by columns and rows. Leave it at 1, or use zero3."
    )
