"""optim=muon: Muon on the hidden matrices, and AdamW on all other parameters.

The arithmetic is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`. That class is not used, since it takes
neither shards nor stacked experts, and always orthogonalizes in bf16. That would magnify the rounding by which two
layouts differ in fp32 to about a hundredth of each update.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.config.schema import Config, OptimConfig
from trainers.devices import Device
from trainers.models.base import Model
from trainers.models.user_module import UserModule
from trainers.optim.adamw import AdamW, AdamWSpec
from trainers.optim.base import (
    Optimizer,
    OptimizerSpec,
    ParamGroup,
    ParamKind,
    TransformHidden,
    gradient_of,
    scale_gradients,
)

log = logging.getLogger(__name__)

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MIN_NORM = 1e-7
ADAMW_UPDATE_RMS = 0.2  # Updates are scaled to this, so that AdamW's learning rate and weight decay carry over.


@dataclasses.dataclass(frozen=True)
class MuonOptions:
    """What `optim.options` may set."""

    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "MuonOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise ConfigError(f"optim=muon has no optim.options.{name}. It has {', '.join(known)}.")
        parsed = cls(**options)
        if type(parsed.momentum) not in (int, float) or not 0 <= parsed.momentum < 1:
            raise ConfigError(f"optim.options.momentum={parsed.momentum} must be from 0 to below 1.")
        if type(parsed.nesterov) is not bool:
            raise ConfigError(f"optim.options.nesterov={parsed.nesterov} must be true or false.")
        if type(parsed.ns_steps) is not int or parsed.ns_steps < 1:
            raise ConfigError(f"optim.options.ns_steps={parsed.ns_steps} must be a whole number above 0.")
        return parsed


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Move the singular values of each matrix of [..., rows, columns] close to 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if is_tall else matrices  # Its Gram matrix is the smaller one.
    x = wide.reshape(-1, *wide.shape[-2:])  # [matrices, short side, long side]
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_NORM)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(steps):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    x = x.reshape(wide.shape)
    return x.mT if is_tall else x


class Muon(Optimizer):
    """Momentum is kept for each element, and so is sharded. Only the orthogonalization needs whole matrices."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        optim: OptimConfig,
        options: MuonOptions,
        dtype: torch.dtype,
        transform_hidden: TransformHidden,
    ) -> None:
        self._hidden = [master for group in groups if group.kind is ParamKind.HIDDEN for master in group.masters]
        self._adamw = AdamW([group for group in groups if group.kind is not ParamKind.HIDDEN], optim)
        self.state = self._adamw.state
        self._weight_decay = optim.weight_decay
        self._options = options
        self._dtype = dtype
        self._transform_hidden = transform_hidden

    @torch.no_grad()
    def step(self, lr: float, grad_factor: float, copies: Mapping[Tensor, Tensor]) -> None:
        """Each hidden gradient is turned into its update in place."""
        self._adamw.step(lr, grad_factor, copies)
        for master in self._hidden:
            scale_gradients([master], grad_factor)
            self._apply_momentum(master)
        self._transform_hidden(self._scaled_orthogonal)
        for master in self._hidden:
            master.mul_(1 - lr * self._weight_decay)
            master.add_(gradient_of(master), alpha=-lr)
            if master in copies:
                copies[master].copy_(master)

    def _apply_momentum(self, master: Tensor) -> None:
        if not self.state.get(master):
            self.state[master] = {"momentum_buffer": torch.zeros_like(master)}
        buffer = self.state[master]["momentum_buffer"]
        gradient = gradient_of(master)
        buffer.lerp_(gradient, 1 - self._options.momentum)
        if self._options.nesterov:
            gradient.lerp_(buffer, self._options.momentum)
        else:
            gradient.copy_(buffer)

    def _scaled_orthogonal(self, matrices: Tensor) -> Tensor:
        orthogonal = orthogonalize(matrices.to(self._dtype), self._options.ns_steps)
        orthogonal_rms = 1 / math.sqrt(max(matrices.shape[-2:]))
        return orthogonal.float() * (ADAMW_UPDATE_RMS / orthogonal_rms)


class MuonSpec(OptimizerSpec):
    """Muon orthogonalizes in bf16 if the model computes in it, and otherwise in fp32."""

    elementwise_state = ("momentum_buffer", *AdamWSpec.elementwise_state)

    def __init__(self, config: Config, device: Device) -> None:
        super().__init__(config, device)
        self._options = MuonOptions.parse(config.optim.options)
        is_bf16 = device.resolve_precision(config.train.precision) == "bf16"
        self._dtype = torch.bfloat16 if is_bf16 else torch.float32

    def build(self, groups: Sequence[ParamGroup], transform_hidden: TransformHidden) -> Optimizer:
        return Muon(groups, self.config.optim, self._options, self._dtype, transform_hidden)

    def classify(self, model: Model) -> dict[str, ParamKind]:
        kinds = super().classify(model)
        hidden = _hidden_matrices(model)
        for name, parameter in model.named_weights():
            is_hidden = kinds.get(name) is ParamKind.MATRIX and id(parameter) in hidden
            if is_hidden and min(parameter.shape[-2:]) > 1:  # A single row is a vector in all but its shape.
                kinds[name] = ParamKind.HIDDEN
        if kinds and ParamKind.HIDDEN not in kinds.values():
            log.warning("optim=muon finds no hidden matrix among the trained parameters, so AdamW steps them all.")
        return kinds


def _hidden_matrices(model: Model) -> set[int]:
    """Return the ids of the parameters that map hidden states to hidden states."""
    # The layers of a user's module are only how it is to be sharded, which must not change the result.
    layers = [] if isinstance(model, UserModule) else model.layers()
    if layers:
        return {id(matrix) for layer in layers for matrix in _linear_maps(layer)}
    all_but_head = _linear_maps(model)[:-1]
    return {id(matrix) for matrix in all_but_head}


def _linear_maps(root: torch.nn.Module) -> list[Tensor]:
    """Return the weights of linear layers, and of experts that are stacked as [experts, rows, columns], in order."""
    matrices: list[Tensor] = []
    for path, module in root.named_modules():
        class_name = type(module).__name__.lower()
        if "norm" in class_name or isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            continue
        holds_experts = "experts" in class_name or path.endswith("experts")
        for attribute, parameter in module.named_parameters(recurse=False):
            is_linear = parameter.ndim == 2 and "weight" in attribute
            is_stack = parameter.ndim == 3 and holds_experts and "bias" not in attribute
            if is_linear or is_stack:
                matrices.append(parameter)
    return matrices
