"""DeepSpeed's settings: ours, under those of a file that the user already has."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.stored import flatten

AUTO = "auto"
ZERO = "zero_optimization"

# These would change what is trained, or where the state is. They are refused if they are on.
_UNSUPPORTED = (
    "amp.enabled",
    "torch_autocast.enabled",
    "tensor_parallel.autotp_size",
    "pipeline",
    "compression_training",
    "curriculum_learning.enabled",
    "hybrid_engine.enabled",
    "prescale_gradients",
    f"{ZERO}.zenflow",
    f"{ZERO}.zero_quantized_weights",
    f"{ZERO}.zero_quantized_gradients",
    f"{ZERO}.zero_quantized_nontrainable_weights",
)
# These are passed on as they are. DeepSpeed itself checks the keys within ZERO, and ignores unknown ones beside it.
_PASSED_ON = (
    ZERO,
    "steps_per_print",
    "wall_clock_breakdown",
    "communication_data_type",
    "comms_logger",
    "flops_profiler",
)
# Our own keys decide these. The file may have them if it does not disagree.
_REPLACED = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "bf16",
    "fp16",
    "optimizer",
    "scheduler",
    "data_types",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)
_SCHEDULERS = {"constant": ["WarmupLR"], "linear": ["WarmupDecayLR"], "cosine": ["WarmupCosineLR"], "wsd": []}


class _Counterpart(NamedTuple):
    """What decides here the same thing as a setting of the file."""

    text: str  # completes "which clashes with ..."
    agreeing_values: list[Any]


def bucket_size(hidden_size: int) -> int:
    """Return how many gradients ZeRO reduces at once."""
    return max(hidden_size**2, 2**18)


def overlaps_reduction(config: Config, stage: int) -> bool:
    """Return whether gradients are reduced on a second stream, while the backward pass goes on.

    Stages 2 and 3 reduce them for every pack. Stage 1 does so only once in an update.
    """
    return stage >= 2 and config.hw.device != "cpu"


def offloaded(config: Config) -> set[str]:
    """Return which of `offload_optimizer` and `offload_param` are on, by engine.offload or by the user's file."""
    engine = config.engine
    if not engine.name.startswith("zero"):
        return set()
    parts = {"offload_optimizer", "offload_param"} if engine.name == "zero3" else {"offload_optimizer"}
    if engine.offload:
        return parts
    given = dict(flatten(read(config))) if engine.deepspeed_json else {}
    return {part for part in parts if given.get(f"{ZERO}.{part}.device") == "cpu"}


def settings(config: Config, precision: str, stored: str, width: int, parameters: int) -> dict[str, Any]:
    """Return DeepSpeed's config for a model whose hidden size is `width`.

    The model computes in `precision`, and its weights are in the precision `stored`.
    """
    given = read(config, precision) if config.engine.deepspeed_json else {}
    passed_on = _without_auto({key: given[key] for key in _PASSED_ON if key in given})
    users_zero = passed_on.get(ZERO, {})
    zero = _zero_defaults(config, width, parameters) | users_zero
    if config.engine.offload:
        for part in sorted(offloaded(config)):
            zero[part] = {"device": "cpu", "pin_memory": config.hw.device != "cpu"} | (users_zero.get(part) or {})
    return {
        "communication_data_type": "fp32",
        **passed_on,
        ZERO: zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,  # Any number above 1 will do, since the engine says where an update ends.
        "gradient_clipping": 0.0,
        "bf16": {"enabled": stored == "bf16"},
        "fp16": {"enabled": stored == "fp16", "loss_scale": 1.0},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def read(config: Config, precision: str | None = None) -> dict[str, Any]:
    """Return the user's file, once it is known to agree with our keys."""
    label = f"engine.deepspeed_json={config.engine.deepspeed_json}"
    try:
        given = json.loads(Path(str(config.engine.deepspeed_json)).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {label}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(given, dict):
        raise ConfigError(f"{label} is not a JSON object.")

    flat = dict(flatten(given))
    for path in _UNSUPPORTED:
        if any(value for key, value in flat.items() if f"{key}.".startswith(f"{path}.")):
            raise ConfigError(f"{label} turns on `{path}`, which would change the result. Take it out.")
    known_sections = {path.partition(".")[0] for path in _UNSUPPORTED + _PASSED_ON + _REPLACED}
    for key in given:
        if key not in known_sections:
            raise ConfigError(f"{label} has `{key}`, which would have no effect here. Take it out.")
    for path, ours in _counterparts(config, precision or config.train.precision).items():
        if path in flat and flat[path] not in (AUTO, *ours.agreeing_values):
            raise ConfigError(
                f"{label} sets `{path}` to {json.dumps(flat[path])}, which clashes with {ours.text}. "
                'Write "auto" there, or make them agree.'
            )
    return given


def _stage(config: Config) -> int:
    return int(config.engine.name[-1])


def _zero_defaults(config: Config, hidden_size: int, parameters: int) -> dict[str, Any]:
    stage = _stage(config)
    bucket = bucket_size(hidden_size)
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": bucket,
        "overlap_comm": overlaps_reduction(config, stage),
    }
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": 10 * hidden_size,
            "stage3_max_live_parameters": 4 * bucket,
            "stage3_max_reuse_distance": 4 * bucket,
            "sub_group_size": min(10**8, max(parameters // 64, 2**18)),
            "leaf_module": {"classes": []},  # Its defaults are for experts that are modules, which the engine finds.
        }
    return zero


def _counterparts(config: Config, precision: str) -> dict[str, _Counterpart]:
    """Return the counterpart of each setting that a file may have, by the setting's dotted path."""
    optim = config.optim
    train = config.train
    engine = config.engine

    def same_as(key: str, value: Any) -> _Counterpart:
        return _Counterpart(f"{key}={value}", [value])

    def is_precision(name: str) -> _Counterpart:
        return _Counterpart(f"train.precision={precision}", [True, False] if precision == AUTO else [precision == name])

    adam_names = ["AdamW", "Adam", "adamw", "adam"] if optim.name.startswith("adamw") else []
    micro_batches = _Counterpart(f"train.micro_tokens={train.micro_tokens}, by which a batch is cut", [])
    offload_devices = ["cpu"] if engine.offload else ["cpu", "none"]
    offload = _Counterpart(f"engine.offload={str(engine.offload).lower()}", offload_devices)
    return {
        "train_batch_size": same_as("train.batch_size", train.batch_size),
        "train_micro_batch_size_per_gpu": micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": same_as("optim.max_grad_norm", optim.max_grad_norm),
        "bf16.enabled": is_precision("bf16"),
        "fp16.enabled": is_precision("fp16"),
        "data_types.grad_accum_dtype": _Counterpart("the fp32 sum of gradients", ["fp32"]),
        f"{ZERO}.stage": _Counterpart(f"engine={engine.name}", [_stage(config)]),
        f"{ZERO}.offload_optimizer.device": offload,
        f"{ZERO}.offload_param.device": offload,
        "optimizer.type": _Counterpart(f"optim={optim.name}", adam_names),
        "optimizer.params.adam_w_mode": _Counterpart(f"optim={optim.name}", [True]),
        "optimizer.params.lr": same_as("optim.lr", optim.lr),
        "optimizer.params.betas": same_as("optim.betas", list(optim.adam_betas)),
        "optimizer.params.eps": same_as("optim.eps", optim.adam_eps),
        "optimizer.params.weight_decay": same_as("optim.weight_decay", optim.weight_decay),
        "scheduler.type": _Counterpart(f"optim.schedule={optim.schedule}", _SCHEDULERS[optim.schedule]),
        "scheduler.params.warmup_min_lr": _Counterpart("a warm-up from 0", [0]),
        "scheduler.params.warmup_max_lr": same_as("optim.lr", optim.lr),
        "scheduler.params.warmup_num_steps": same_as("optim.warmup", optim.warmup),
        "scheduler.params.warmup_type": _Counterpart("a linear warm-up", ["linear"]),
        "scheduler.params.total_num_steps": same_as("train.steps", train.steps),
    }


def _without_auto(node: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without those that are "auto". These take our value, or else DeepSpeed's default."""
    kept = {}
    for key, value in node.items():
        if value != AUTO:
            kept[key] = _without_auto(value) if isinstance(value, dict) else value
    return kept
