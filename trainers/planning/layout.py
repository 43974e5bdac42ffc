"""Which engines go with what, and whether a mesh divides what it must."""

from trainers.config.errors import ConfigError
from trainers.config.schema import AlgoNeeds, Config, EngineConfig
from trainers.planning import deepspeed_json
from trainers.planning.optimizer import check_can_shard
from trainers.planning.shape import Shape


def check_pairings(config: Config) -> None:
    engine, model = config.engine, config.model
    if engine.name == "mesh" and engine.tp * engine.pp > 1 and not _can_split_layers(config.algo.needs):
        raise ConfigError(
            f"engine.tp and engine.pp serve SFT and pretraining only. For algo={config.algo.name}, leave them at 1."
        )
    if engine.tp > 1 and model.lora.is_on:
        raise ConfigError("engine.tp cannot split adapted layers. Leave it at 1, or train without LoRA.")
    if model.quantize and engine.name in ("zero3", "mesh"):
        raise ConfigError(f"engine={engine.name} cannot shard quantized weights. Use ddp, or leave out model.quantize.")
    if engine.name in ("zero1", "zero2", "zero3", "mesh"):
        check_can_shard(config)
    if config.rollout.name == "vllm" and (model.quantize or not model.path):
        raise ConfigError("rollout=vllm needs a model.path, and no model.quantize. Use rollout=builtin.")
    if (config.hw.devices or config.rollout.tp) % config.rollout.tp:
        raise ConfigError(f"rollout.tp={config.rollout.tp} does not divide a node's {config.hw.devices} devices.")
    if engine.deepspeed_json and engine.name.startswith("zero"):
        deepspeed_json.read(config)


def _can_split_layers(needs: AlgoNeeds) -> bool:
    """Return whether tensor and pipeline parallelism serve the algorithm: one language model, and no sampling."""
    return needs.includes("language_model") and not needs.sampler and needs.trained + needs.frozen == ["actor"]


def describe(engine: EngineConfig) -> str:
    sizes = [f"{key} {size}" for key in ("tp", "pp") if (size := getattr(engine, key)) > 1]
    details = [*sizes, *(key for key in ("sp", "offload") if getattr(engine, key))]
    return engine.name + (f" ({', '.join(details)})" if details else "")


def check_mesh(engine: EngineConfig, devices: int | None, shape: Shape | None) -> None:
    """As far as the devices and the shape are known."""
    if devices and devices % (engine.tp * engine.pp):
        raise ConfigError(
            f"engine.tp={engine.tp} x engine.pp={engine.pp} does not divide the {devices} device{'s' * (devices > 1)}. "
            "Change one of them, or hw.devices."
        )
    if shape:
        for key, what, count in (
            ("tp", "attention heads", shape.heads),
            ("tp", "key-value heads", shape.kv_heads),
            ("tp", "feed-forward units", shape.all_ffn),
            ("pp", "layers", shape.layers),
        ):
            if count % (size := getattr(engine, key)):
                fitting = ", ".join(str(other) for other in range(1, min(count, 64) + 1) if count % other == 0)
                raise ConfigError(
                    f"engine.{key}={size} does not divide the model's {count} {what}. Choose from {fitting}."
                )
