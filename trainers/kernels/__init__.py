"""The few operations that a step spends its time in, each with a portable kernel and with native ones.

Callers use the names below, and never learn which backend runs. `portable/` is plain torch: the reference, and what a
device without kernels of its own runs. `c/` serves CPUs, and `triton/` serves CUDA and ROCm. `operations.py` says what
each operation promises, and `dispatch.py` selects its backend.
"""

from trainers.kernels.arguments import (
    BLOCK,
    MIN_LOG_PROB,
    AdamSettings,
    AdamTensors,
    AttentionSpec,
    AttentionWindow,
    BlockTables,
    Convolution,
    LayerCache,
    LogitTransform,
    ScanInputs,
    ScanSpec,
    StateCache,
    StateSlots,
    TreeMask,
)
from trainers.kernels.dispatch import (
    KernelRequest,
    backend_name,
    can_replay,
    describe,
    recording_requests,
    select_backends,
    start,
)
from trainers.kernels.head import Targets, TrainedRows, log_probs
from trainers.kernels.operations import (
    adamw,
    attend_densely,
    convolve,
    convolve_step,
    decode_attention,
    draw,
    few_row_linear,
    gated_silu,
    grouped_product,
    pack_attention,
    rms_norm,
    rotate,
    scan,
    scan_step,
)
from trainers.kernels.sizes import next_power_of_two

__all__ = [
    "BLOCK",
    "MIN_LOG_PROB",
    "AdamSettings",
    "AdamTensors",
    "AttentionSpec",
    "AttentionWindow",
    "BlockTables",
    "Convolution",
    "KernelRequest",
    "LayerCache",
    "LogitTransform",
    "ScanInputs",
    "ScanSpec",
    "StateCache",
    "StateSlots",
    "Targets",
    "TrainedRows",
    "TreeMask",
    "adamw",
    "attend_densely",
    "backend_name",
    "can_replay",
    "convolve",
    "convolve_step",
    "decode_attention",
    "describe",
    "draw",
    "few_row_linear",
    "gated_silu",
    "grouped_product",
    "log_probs",
    "next_power_of_two",
    "pack_attention",
    "recording_requests",
    "rms_norm",
    "rotate",
    "scan",
    "scan_step",
    "select_backends",
    "start",
]
