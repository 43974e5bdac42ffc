"""DeepSpeed's settings: ours, under those of a file that the user already has."""

import json
from pathlib import Path
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.stored import flatten

AUTO = "auto"
ZERO = "zero_optimization"
# Sections that would change what is trained, or where the state is, and are refused if they are on.
_UNSERVED = (
    *("amp.enabled", "torch_autocast.enabled", "tensor_parallel.autotp_size", "pipeline", "compression_training"),
    *("curriculum_learning.enabled", "hybrid_engine.enabled", "prescale_gradients", f"{ZERO}.zenflow"),
    *(f"{ZERO}.zero_quantized_{what}" for what in ("weights", "gradients", "nontrainable_weights")),
)
# Passed on as they are. DeepSpeed itself checks the keys within ZERO, and ignores unknown ones beside it.
_PASSED = (ZERO, "steps_per_print", "wall_clock_breakdown", "communication_data_type", "comms_logger", "flops_profiler")
_OURS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_SECTIONS = (
    "bf16", "fp16", "optimizer", "scheduler", "data_types", "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)  # fmt: skip


def bucket_size(width: int) -> int:
    return max(width**2, 2**18)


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
    """For a model of that width, whose weights are `stored` in that precision."""
    given = read(config, precision) if config.engine.deepspeed_json else {}
    stage, is_cpu = int(config.engine.name[-1]), config.hw.device == "cpu"
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": bucket_size(width),
        "overlap_comm": overlaps_reduction(config, stage),
    }
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket_size(width),
            "stage3_param_persistence_threshold": 10 * width,
            "stage3_max_live_parameters": 4 * bucket_size(width),
            "stage3_max_reuse_distance": 4 * bucket_size(width),
            "sub_group_size": min(10**8, max(parameters // 64, 2**18)),
            "leaf_module": {"classes": []},  # its defaults are for experts that are modules, which the engine finds
        }
    passed = _without_auto({key: given[key] for key in _PASSED if key in given})
    own = passed.get(ZERO, {})
    zero |= own
    if config.engine.offload:
        for part in sorted(offloaded(config)):
            zero[part] = {"device": "cpu", "pin_memory": not is_cpu} | (own.get(part) or {})
    return {
        "communication_data_type": "fp32",
        **passed,
        ZERO: zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,  # any number above 1: the engine says where an update ends
        "gradient_clipping": 0.0,
        "bf16": {"enabled": stored == "bf16"},
        "fp16": {"enabled": stored == "fp16", "loss_scale": 1.0},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def read(config: Config, precision: str | None = None) -> dict[str, Any]:
    """The file, once it is known to agree with our keys."""
    label = f"engine.deepspeed_json={config.engine.deepspeed_json}"
    try:
        given = json.loads(Path(str(config.engine.deepspeed_json)).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {label}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(given, dict):
        raise ConfigError(f"{label} is not a JSON object.")
    flat = dict(flatten(given))
    for path in _UNSERVED:
        if any(value for key, value in flat.items() if f"{key}.".startswith(f"{path}.")):
            raise ConfigError(f"{label} turns on `{path}`, which would change the result. Take it out.")
    for key in given.keys() - {*_PASSED, *_OURS, *_SECTIONS, *(path.partition(".")[0] for path in _UNSERVED)}:
        raise ConfigError(f"{label} has `{key}`, which would have no effect here. Take it out.")
    for path, (key, allowed) in _agreements(config, precision or config.train.precision).items():
        if path in flat and flat[path] not in (AUTO, *allowed):
            raise ConfigError(
                f"{label} sets `{path}` to {json.dumps(flat[path])}, which clashes with {key}. "
                'Write "auto" there, or make them agree.'
            )
    return given


def _agreements(config: Config, precision: str) -> dict[str, tuple[str, list[Any]]]:
    """For a setting of the file: our key for the same thing, and the values that agree with it."""
    optim, train, engine = config.optim, config.train, config.engine

    def same(key: str, value: Any) -> tuple[str, list[Any]]:
        return f"{key}={value}", [value]

    adam_names = ["AdamW", "Adam", "adamw", "adam"] if optim.name.startswith("adamw") else []
    schedules = {"constant": ["WarmupLR"], "linear": ["WarmupDecayLR"], "cosine": ["WarmupCosineLR"]}
    packs: tuple[str, list[Any]] = (f"train.micro_tokens={train.micro_tokens}, by which a batch is cut", [])
    places = f"engine.offload={str(engine.offload).lower()}", ["cpu"] if engine.offload else ["cpu", "none"]
    return {
        "train_batch_size": same("train.batch_size", train.batch_size),
        "train_micro_batch_size_per_gpu": packs,
        "gradient_accumulation_steps": packs,
        "gradient_clipping": same("optim.max_grad_norm", optim.max_grad_norm),
        **{
            f"{name}.enabled": (
                f"train.precision={precision}",
                [precision == name] if precision != AUTO else [True, False],
            )
            for name in ("bf16", "fp16")
        },
        "data_types.grad_accum_dtype": ("the fp32 sum of gradients", ["fp32"]),
        f"{ZERO}.stage": (f"engine={engine.name}", [int(engine.name[-1])]),
        f"{ZERO}.offload_optimizer.device": places,
        f"{ZERO}.offload_param.device": places,
        "optimizer.type": (f"optim={optim.name}", adam_names),
        "optimizer.params.adam_w_mode": (f"optim={optim.name}", [True]),
        **{
            f"optimizer.params.{key}": same(f"optim.{key}", getattr(optim, key))
            for key in ("lr", "betas", "eps", "weight_decay")
        },
        "scheduler.type": (f"optim.schedule={optim.schedule}", schedules[optim.schedule]),
        "scheduler.params.warmup_min_lr": ("a warm-up from 0", [0]),
        "scheduler.params.warmup_max_lr": same("optim.lr", optim.lr),
        "scheduler.params.warmup_num_steps": same("optim.warmup", optim.warmup),
        "scheduler.params.warmup_type": ("a linear warm-up", ["linear"]),
        "scheduler.params.total_num_steps": same("train.steps", train.steps),
    }


def _without_auto(node: dict[str, Any]) -> dict[str, Any]:
    """What is left to us takes our value, or else DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value for key, value in node.items() if value != AUTO
    }
