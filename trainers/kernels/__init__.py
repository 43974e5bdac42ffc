"""The few operations that a step spends its time in, each in a portable form and in native ones.

Callers use the names below, and never learn which form runs. `portable/` is plain torch: the reference, and what a
device without kernels of its own runs. `c/` serves CPUs, and `triton/` serves CUDA and ROCm.
"""

from trainers.kernels.arguments import (
    BLOCK,
    LEAST_LOG_PROB,
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    AttentionWindow,
    BlockTables,
    LayerCache,
    LogitRule,
    TreeMask,
)
from trainers.kernels.dispatch import (
    KernelRequest,
    backend_name,
    can_replay,
    check,
    describe,
    recording_requests,
    start,
)
from trainers.kernels.head import Replacement, Targets, log_probs
from trainers.kernels.operations import (
    adamw,
    decode_attention,
    draw,
    few_row_linear,
    gated_silu,
    pack_attention,
    rms_norm,
    rotate,
)
from trainers.kernels.sizes import next_power_of_two

__all__ = [
    "BLOCK",
    "LEAST_LOG_PROB",
    "AdamSettings",
    "AdamTensors",
    "AttentionSpec",
    "AttentionWindow",
    "BlockTables",
    "KernelRequest",
    "LayerCache",
    "LogitRule",
    "Replacement",
    "Targets",
    "TreeMask",
    "adamw",
    "backend_name",
    "can_replay",
    "check",
    "decode_attention",
    "describe",
    "draw",
    "few_row_linear",
    "gated_silu",
    "log_probs",
    "next_power_of_two",
    "pack_attention",
    "recording_requests",
    "rms_norm",
    "rotate",
    "start",
]
