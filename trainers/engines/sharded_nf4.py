"""model.quantize=nf4 under an engine that shards weights.

ZeRO-3 and FSDP2 shard floating-point parameters, so the frozen linear layers are taken out of their hands. Each rank
keeps an equal run of a layer's blocks, as four-bit codes with their scales. A pass gathers them for a moment.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError
from trainers.models.base import Model
from trainers.models.patching import replace_forward

BLOCK = 64  # weights that share a scale, as in transformers


class ShardedNf4:
    """The quantized layers of a model, spread over `group`, or by default over all ranks."""

    def __init__(self, model: Model, group: Any, device: torch.device) -> None:
        """Take their weights out of the model, in place."""
        if not all(parameter.is_floating_point() for parameter in model.parameters()):
            raise ConfigError(
                "A model's files are quantized, and such weights cannot be sharded. Give the original model, which "
                "model.quantize=nf4 can shard, or use engine=ddp or zero2."
            )
        layers = model.layers_to_quantize()
        if layers and model.branching():
            raise ConfigError("The experts of this model cannot be quantized and sharded. Use engine=ddp or zero2.")
        self._weights = {name: _Weight(layer, group, device) for name, layer in layers.items()}
        for name, layer in layers.items():
            del layer.weight
            replace_forward(layer, functools.partial(_forward, layer, self._weights[name]))

    def load(self, source: Model) -> Iterator[str]:
        """Quantize this rank's part of each weight, and yield its name."""
        if not self._weights:
            return
        for name, whole in source.initial_weights(self._weights):
            self._weights[name].set(whole)
            yield name

    def gather_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight whole and dequantized, in its layer's own layout."""
        for name, weight in self._weights.items():
            whole = weight.gather(dtype)
            yield name, whole.T.contiguous() if weight.is_transposed else whole

    def resident(self) -> list[Tensor]:
        return [weight.shard for weight in self._weights.values()]


class _Weight:
    """One layer's weight, as [outputs, inputs]."""

    def __init__(self, layer: Any, group: Any, device: torch.device) -> None:
        self.is_transposed = isinstance(layer, Conv1D)
        self._shape = layer.weight.T.shape if self.is_transposed else layer.weight.shape
        self._group = group
        self._ranks = dist.get_world_size(group)
        self._own_blocks = math.ceil(self._shape.numel() / BLOCK / self._ranks)
        self._code_bytes = self._own_blocks * BLOCK // 2
        self.shard = torch.empty(0, dtype=torch.uint8, device=device)  # The codes, and then the scales in fp32.

    def set(self, whole: Tensor) -> None:
        from bitsandbytes.functional import quantize_4bit

        size = self._own_blocks * BLOCK
        start = dist.get_rank(self._group) * size
        if self.is_transposed:
            whole = whole.T
        own = whole.flatten()[start : start + size]
        own = F.pad(own, (0, size - len(own))).to(self.shard.device)
        codes, state = quantize_4bit(own.view(-1, BLOCK), blocksize=BLOCK, quant_type="nf4")
        self.shard = torch.cat([codes.flatten(), state.absmax.float().view(torch.uint8)])

    def gather(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        gathered = self.shard.new_empty(self._ranks * len(self.shard))
        dist.all_gather_into_tensor(gathered, self.shard, group=self._group)
        by_rank = gathered.view(self._ranks, -1)
        codes = by_rank[:, : self._code_bytes].reshape(-1, 1)
        scales = by_rank[:, self._code_bytes :].flatten().view(torch.float32)
        state = QuantState(scales, torch.Size([len(scales), BLOCK]), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(codes, state).flatten()[: self._shape.numel()].view(self._shape)


def _forward(layer: Any, weight: _Weight, inputs: Tensor) -> Tensor:
    output = _Product.apply(inputs, weight)
    return output if layer.bias is None else output + layer.bias


class _Product(torch.autograd.Function):
    """A linear layer whose weight is gathered again for the backward pass, and so is not kept until then."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: _Weight) -> Tensor:
        ctx.weight = weight
        return F.linear(inputs, weight.gather(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight.gather(gradient.dtype), None
