"""Which engines go with what, and whether a mesh divides what it must."""

from trainers.config.errors import ConfigError
from trainers.config.schema import AlgoNeeds, Config, EngineConfig
from trainers.planning import deepspeed_json
from trainers.planning.optimizer import check_can_shard
from trainers.planning.shape import Shape

_LARGEST_SUGGESTED_DEGREE = 64


def check_pairings(config: Config) -> None:
    """Raise ConfigError if the engine or the sampler cannot serve the algorithm, the model or the optimizer."""
    engine = config.engine
    model = config.model
    if engine.name == "mesh" and engine.tp * engine.pp > 1 and not _can_split_layers(config.algo.needs):
        raise ConfigError(
            f"engine.tp and engine.pp serve only SFT, pretraining, DPO and KTO. For algo={config.algo.name}, leave "
            "them at 1."
        )
    if engine.tp > 1 and model.lora.is_on:
        raise ConfigError("engine.tp cannot split adapted layers. Leave it at 1, or train without LoRA.")
    if model.quantize and engine.name in ("zero3", "mesh"):
        raise ConfigError(f"engine={engine.name} cannot shard quantized weights. Use ddp, or leave out model.quantize.")
    if engine.name in ("zero1", "zero2", "zero3", "mesh"):
        check_can_shard(config)
    if config.rollout.name == "vllm" and (model.quantize or not model.path):
        raise ConfigError("rollout=vllm needs a model.path, and no model.quantize. Use rollout=builtin.")
    if config.hw.devices and config.hw.devices % config.rollout.tp:
        raise ConfigError(f"rollout.tp={config.rollout.tp} does not divide a node's {config.hw.devices} devices.")
    if engine.deepspeed_json and engine.name.startswith("zero"):
        deepspeed_json.read(config)


def check_mesh(engine: EngineConfig, devices: int | None, shape: Shape | None) -> None:
    """Raise ConfigError unless engine.tp and engine.pp divide the devices and the model, as far as those are known."""
    if devices and devices % (engine.tp * engine.pp):
        noun = "device" if devices == 1 else "devices"
        raise ConfigError(
            f"engine.tp={engine.tp} x engine.pp={engine.pp} does not divide the {devices} {noun}. "
            "Change one of them, or hw.devices."
        )
    if shape:
        _check_divides("engine.tp", engine.tp, shape.num_heads, "attention heads")
        _check_divides("engine.tp", engine.tp, shape.num_kv_heads, "key-value heads")
        _check_divides("engine.tp", engine.tp, shape.total_ffn_size, "feed-forward units")
        _check_divides("engine.pp", engine.pp, shape.num_layers, "layers")


def describe(engine: EngineConfig) -> str:
    """Return the engine as the plan shows it, such as `mesh (tp 2, sp)`."""
    details = []
    if engine.tp > 1:
        details.append(f"tp {engine.tp}")
    if engine.pp > 1:
        details.append(f"pp {engine.pp}")
    if engine.sp:
        details.append("sp")
    if engine.offload:
        details.append("offload")
    return f"{engine.name} ({', '.join(details)})" if details else engine.name


def _can_split_layers(needs: AlgoNeeds) -> bool:
    """Return whether tensor and pipeline parallelism serve the algorithm: one trained LM, and no sampling."""
    if needs.has_preferences:  # Checkpoints leave their reference out.
        return not needs.score_head
    return needs.includes("language_model") and not needs.sampler and needs.trained + needs.frozen == ["actor"]


def _check_divides(key: str, degree: int, count: int, what: str) -> None:
    if count % degree == 0:
        return
    divisors = [str(other) for other in range(1, _LARGEST_SUGGESTED_DEGREE + 1) if count % other == 0]
    raise ConfigError(f"{key}={degree} does not divide the model's {count} {what}. Choose from {', '.join(divisors)}.")
