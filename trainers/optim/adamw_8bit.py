"""optim=adamw_8bit: AdamW with its moments quantized in blocks, through bitsandbytes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainers.config.schema import OptimConfig
from trainers.optim.base import (
    Optimizer,
    OptimizerSpec,
    ParamGroup,
    ParamKind,
    State,
    TransformHidden,
    refresh_copies,
    scale_gradients,
)

# bitsandbytes passes a tensor's size as a signed 32-bit integer. The margin is for padding to ranks and to blocks.
MAX_ELEMENTS = 2**31 - 2**20


class AdamW8bit(Optimizer):
    """bitsandbytes' AdamW8bit, with the moments of embeddings in fp32."""

    def __init__(self, groups: Sequence[ParamGroup], optim: OptimConfig) -> None:
        import bitsandbytes

        torch_groups = [{"params": group.masters, "weight_decay": group.weight_decay(optim)} for group in groups]
        self._optimizer = bitsandbytes.optim.AdamW8bit(torch_groups, optim.lr, optim.adam_betas, optim.adam_eps)
        self._masters = [master for group in groups for master in group.masters]
        self.state = self._optimizer.state
        for group in groups:
            if group.kind is ParamKind.EMBEDDING:  # Its rows' gradients differ too much to share a block's scale.
                self._keep_in_fp32(group.masters)

    def step(self, lr: float, grad_factor: float, copies: Mapping[Tensor, Tensor]) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        scale_gradients(self._masters, grad_factor)
        self._optimizer.step()
        refresh_copies(copies)

    def _keep_in_fp32(self, masters: Sequence[Tensor]) -> None:
        """bitsandbytes chooses its kernel by the dtype of the moments that it finds."""
        for master in masters:
            self.state[master] = {"step": 0, "state1": torch.zeros_like(master), "state2": torch.zeros_like(master)}


class AdamW8bitSpec(OptimizerSpec):
    """8-bit AdamW on every parameter."""

    state_is_reshardable = False  # A block of moments can straddle parameters, and starts where its shard does.

    def build(self, groups: Sequence[ParamGroup], transform_hidden: TransformHidden) -> Optimizer:
        return AdamW8bit(groups, self.config.optim)

    def max_master_elements(self, device_type: str) -> float:
        """Only an accelerator's kernel has a limit. Stored moments that were stepped on the host may be beyond it."""
        return math.inf if device_type == "cpu" else MAX_ELEMENTS

    def serialize(self, state: State) -> dict[str, Tensor]:
        tensors = {}
        for key, value in state.items():
            is_shared = key.startswith("qmap")  # All masters share these tables, which safetensors would refuse.
            tensors[key] = value.clone() if is_shared else torch.as_tensor(value)
        return tensors

    def deserialize(self, tensors: dict[str, Tensor], device: torch.device) -> State:
        state = super().deserialize(tensors, device)
        if "step" in state:
            state["step"] = int(state["step"])
        return state
