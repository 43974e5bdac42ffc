"""Tensor and sequence parallelism over a stock model's layers, by the plan in its own config.

A layer consists of blocks, such as attention and the MLP, and the plan says how to split each block's children.
Whatever the plan does not name stays whole on each tensor rank.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainers.config.errors import ConfigError
from trainers.models.causal_lm import PackedLM
from trainers.models.lora.layers import ADAPTER_NAME

BY_TOKENS = Shard(1)  # Hidden states are [1, tokens, width].

# The styles in transformers' plans that are served here.
COLUMNS = "colwise"
ROWS = "rowwise"
PER_HEAD = "replicated_with_grad_allreduce"  # It stays whole, and is applied to this rank's heads alone.


class TensorParallel:
    """Splits layers among the ranks of `mesh`. With sequence parallelism, each has some tokens between the blocks."""

    def __init__(self, model: PackedLM, layers: Sequence[Any], mesh: DeviceMesh, is_sequence_parallel: bool) -> None:
        config = model.hf_model.config.get_text_config()
        self._family = config.model_type
        self._plan = _read_plan(config)
        self._mesh = mesh
        self._is_sequence_parallel = is_sequence_parallel
        self._placement_between_blocks = BY_TOKENS if is_sequence_parallel else Replicate()
        # Modules whose parameters are whole on each rank, and get only a part of their gradient there.
        self._partial_modules: set[torch.nn.Module] = set()
        self._complete_modules: set[torch.nn.Module] = set()  # These see all tokens, under sequence parallelism too.
        if is_sequence_parallel:
            _transform_input(layers[0], self._scatter_tokens)
            layers[-1].register_forward_hook(lambda layer, args, hidden: self._replicate(hidden).to_local())

    def split(self, layer: torch.nn.Module) -> None:
        """Split the layer's blocks, in place."""
        modules = dict(layer.named_modules())
        for block_name, styles in self._plan.items():
            block = modules.get(block_name)
            # A mixture of experts may stand in for the dense block of the plan.
            if block is not None and any(child in block._modules for child in styles):
                self._split_block(block, styles)
        if self._is_sequence_parallel:  # Whatever is not split sees only this rank's tokens.
            for module in set(layer.modules()) - self._complete_modules:
                if not any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
                    self._partial_modules.add(module)

    def _split_block(self, block: torch.nn.Module, styles: dict[str, str]) -> None:
        for parameter_name, _ in block.named_parameters():
            child_name = parameter_name.partition(".")[0]
            if child_name not in styles or child_name not in block._modules:
                raise _cannot_split(self._family)
        for child_name, child in block.named_children():
            style = styles.get(child_name)
            if style == COLUMNS:
                self._split_by_columns(child)
            elif style == ROWS:
                self._split_by_rows(child)
            elif style == PER_HEAD:
                self._partial_modules.update(child.modules())
        # All of the block's projections take one DTensor, so that their gradients are reduced once.
        _transform_input(block, self._replicate)

    def _split_by_columns(self, layer: Any) -> None:
        """Of an adapter, the matrix on the side of the split is split too, and the other stays whole."""
        linears = [layer]
        if hasattr(layer, "lora_A"):
            linears = [layer.base_layer, layer.lora_B[ADAPTER_NAME]]
            _transform_input(layer.lora_A[ADAPTER_NAME], lambda hidden: hidden.to_local())
            self._complete_modules.add(layer.lora_A[ADAPTER_NAME])
        for linear in linears:
            parallelize_module(linear, self._mesh, ColwiseParallel(), src_data_rank=None)

    def _split_by_rows(self, layer: Any) -> None:
        linears = [layer]
        if hasattr(layer, "lora_A"):
            linears = [layer.base_layer, layer.lora_A[ADAPTER_NAME]]
        for linear in linears:
            by_rows = RowwiseParallel(output_layouts=self._placement_between_blocks)
            parallelize_module(linear, self._mesh, by_rows, src_data_rank=None)

    def reduce_replicated_gradient(self, module: torch.nn.Module, gradient: Tensor) -> None:
        """Complete, in place, the gradient of one of the module's parameters that is whole on each rank."""
        dist.all_reduce(gradient, group=self._mesh.get_group())
        if module not in self._partial_modules:  # These differ only by rounding. With their mean, no rank drifts.
            gradient /= self._mesh.size()

    def _scatter_tokens(self, hidden: Tensor) -> Tensor:
        replicated = DTensor.from_local(hidden, self._mesh, [Replicate()], run_check=False)
        return replicated.redistribute(placements=[BY_TOKENS]).to_local()

    def _replicate(self, hidden: Tensor) -> DTensor:
        """Return the hidden states of all tokens, given them as they lie between blocks."""
        distributed = DTensor.from_local(hidden, self._mesh, [self._placement_between_blocks], run_check=False)
        return distributed.redistribute(placements=[Replicate()])


def _read_plan(config: Any) -> dict[str, dict[str, str]]:
    """Return the style of each child of each block, from entries such as `layers.*.mlp.up_proj: colwise`."""
    plan: dict[str, dict[str, str]] = defaultdict(dict)
    for pattern, style in (config.base_model_tp_plan or {}).items():
        path = pattern.removeprefix("layers.*.")
        if path.count(".") != 1 or "experts" in path:
            continue
        if style not in (COLUMNS, ROWS, PER_HEAD):
            raise _cannot_split(config.model_type)
        block, child = path.split(".")
        plan[block][child] = style
    if not plan:
        raise _cannot_split(config.model_type)
    return plan


def _transform_input(module: torch.nn.Module, transform: Callable[[Any], Tensor]) -> None:
    """Make the module take `transform` of its hidden states, whether they come by position or by keyword."""
    module.register_forward_pre_hook(functools.partial(_with_transformed_hidden, transform), with_kwargs=True)


def _with_transformed_hidden(
    transform: Callable[[Tensor], Tensor], module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        hidden, *rest = args
        return (transform(hidden), *rest), kwargs
    return args, kwargs | {"hidden_states": transform(kwargs["hidden_states"])}


def _cannot_split(family: str) -> ConfigError:
    return ConfigError(
        f"engine.tp cannot split the layers of a {family} by columns and rows. Leave it at 1, or use zero3."
    )
