"""The few operations that a step spends its time in, each in a portable form and in native ones.

Callers use the names below, and never learn which form runs. `portable/` is plain torch: the reference, and what a
device without kernels of its own runs. `c/` serves CPUs, and `triton/` serves CUDA and ROCm.
"""

from trainers.kernels.arguments import (
    BLOCK,
    LEAST_LOG_PROB,
    AdamSettings,
    AdamTensors,
    AttentionWindow,
    BlockTables,
    Layer,
    LayerCache,
    LogitRule,
    TreeMask,
)
from trainers.kernels.choice import Demand, can_replay, check, describe, form_name, start, surveying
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

__all__ = [
    "BLOCK",
    "LEAST_LOG_PROB",
    "AdamSettings",
    "AdamTensors",
    "AttentionWindow",
    "BlockTables",
    "Demand",
    "Layer",
    "LayerCache",
    "LogitRule",
    "Replacement",
    "Targets",
    "TreeMask",
    "adamw",
    "can_replay",
    "check",
    "decode_attention",
    "describe",
    "draw",
    "few_row_linear",
    "form_name",
    "gated_silu",
    "log_probs",
    "pack_attention",
    "rms_norm",
    "rotate",
    "start",
    "surveying",
]
