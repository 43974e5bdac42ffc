"""Which engines go with what, and whether a mesh divides what it must."""

import dataclasses
from collections.abc import Mapping

from trainers.config.errors import ConfigError
from trainers.config.keys import has_own_class
from trainers.config.reward_mix import held_out_reward, parts_of
from trainers.config.schema import AlgoConfig, Config, EngineConfig
from trainers.planning import deepspeed_json
from trainers.planning.optimizer import check_can_shard
from trainers.planning.shape import Shape

_LARGEST_SUGGESTED_DEGREE = 64


def check_pairings(config: Config) -> None:
    """Raise ConfigError if the engine or the sampler cannot serve the algorithm, the model or the optimizer."""
    engine = config.engine
    model = config.model
    if engine.name == "mesh" and engine.tp * engine.pp > 1 and not _can_split_layers(config.algo):
        raise ConfigError(
            f"engine.tp and engine.pp serve only SFT, pretraining, DPO and KTO. For algo={config.algo.name}, leave "
            "them at 1."
        )
    if engine.cp * engine.ep > 1 and not config.algo.needs.includes("language_model"):
        raise ConfigError("engine.cp and engine.ep serve language models only. Leave them at 1.")
    if engine.tp > 1 and model.quantize:
        raise ConfigError("engine.tp cannot split quantized layers. Leave it at 1, or leave out model.quantize.")
    if engine.tp > 1 and model.lora.dropout:
        raise ConfigError("engine.tp splits the inputs that model.lora.dropout would mask. Leave one of them out.")
    if engine.name in ("zero1", "zero2", "zero3", "mesh"):
        check_can_shard(config)
    if config.rollout.name == "vllm" and (model.quantize or not model.path):
        raise ConfigError("rollout=vllm needs a model.path, and no model.quantize. Use rollout=builtin.")
    if config.hw.devices and config.hw.devices % config.rollout.tp:
        raise ConfigError(f"rollout.tp={config.rollout.tp} does not divide a node's {config.hw.devices} devices.")
    if engine.deepspeed_json and engine.name.startswith("zero"):
        deepspeed_json.read(config)


def check_can_read_images(config: Config) -> None:
    """Raise ConfigError if a part of the run could not be shown the images that the rows have."""
    rewards = [reward for reward in (config.reward, held_out_reward(config)) if reward]
    rewards += [part for mix in rewards for part in parts_of(mix).values()]
    has_judge = config.algo.needs.reward and any(reward.path for reward in rewards)
    has_other_sampler = config.rollout.name == "vllm" or has_own_class(config.rollout)
    obstacles = {
        "only rollout=builtin takes them": config.algo.needs.sampler and has_other_sampler,
        "an agent's requests cannot hold them. Use rollout.tools or rollout.environment": config.rollout.agent,
        "a reward model would score the text alone. Use another reward": has_judge,
        "transformers has no class that loads such a reward model. Use algo=dpo": config.algo.needs.score_head,
        "engine.pp would need their features on several stages. Use engine.tp, or zero3": config.engine.pp > 1,
        "engine.sp divides the tokens that their features go to. Use engine.cp": config.engine.sp,
    }
    for reason, applies in obstacles.items():
        if applies:
            raise ConfigError(f"The rows have images, and {reason}.")


def check_mesh(engine: EngineConfig, devices: int | None, shape: Shape | None) -> None:
    """Raise ConfigError unless the mesh's degrees divide the devices and the model, as far as those are known."""
    if devices and devices % (engine.tp * engine.pp):
        noun = "device" if devices == 1 else "devices"
        raise ConfigError(
            f"engine.tp={engine.tp} x engine.pp={engine.pp} does not divide the {devices} {noun}. "
            "Change one of them, or hw.devices."
        )
    for key, degree in (("engine.cp", engine.cp), ("engine.ep", engine.ep)):
        if devices and devices // (engine.tp * engine.pp) % degree:
            raise ConfigError(
                f"{key}={degree} does not divide the {devices // (engine.tp * engine.pp)} data-parallel ranks that "
                "engine.tp and engine.pp leave. Change one of them, or hw.devices."
            )
    if shape:
        _check_divides("engine.tp", engine.tp, shape.num_heads, "attention heads")
        _check_divides("engine.tp", engine.tp, shape.num_kv_heads, "key-value heads")
        _check_divides("engine.tp", engine.tp, shape.total_ffn_size, "feed-forward units")
        _check_divides("engine.pp", engine.pp, shape.num_layers, "layers")
        heads = "attention heads" if engine.tp == 1 else "attention heads on each tensor rank"
        _check_divides("engine.cp", engine.cp, shape.num_heads // engine.tp, heads)
        if shape.num_experts:
            _check_divides("engine.ep", engine.ep, shape.num_experts, "experts")
        elif engine.ep > 1:
            raise ConfigError("engine.ep needs a mixture of experts, and this model has none. Leave it at 1.")


def check_other_shapes(engine: EngineConfig, shapes: Mapping[str, Shape]) -> None:
    """Do as `check_mesh` does for the models of other roles, which may be dense beside an actor that is not."""
    for role, shape in shapes.items():
        try:
            check_mesh(engine if shape.num_experts else dataclasses.replace(engine, ep=1), None, shape)
        except ConfigError as error:
            raise ConfigError(str(error).replace("the model's", f"the {role}'s")) from None


def describe(engine: EngineConfig) -> str:
    """Return the engine as the plan shows it, such as `mesh (tp 2, sp)`."""
    degrees = {"tp": engine.tp, "pp": engine.pp, "cp": engine.cp, "ep": engine.ep}
    details = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    if engine.sp:
        details.append("sp")
    if engine.offload:
        details.append("offload")
    return f"{engine.name} ({', '.join(details)})" if details else engine.name


def _can_split_layers(algo: AlgoConfig) -> bool:
    """Return whether tensor and pipeline parallelism serve the algorithm: one trained LM, and no sampling."""
    needs = algo.needs
    if needs.has_preferences and not has_own_class(algo):  # Checkpoints leave their reference out.
        return not needs.score_head
    return needs.includes("language_model") and not needs.sampler and needs.trained + needs.frozen == ["actor"]


def _check_divides(key: str, degree: int, count: int, what: str) -> None:
    if count % degree == 0:
        return
    divisors = [str(other) for other in range(1, _LARGEST_SUGGESTED_DEGREE + 1) if count % other == 0]
    raise ConfigError(f"{key}={degree} does not divide the model's {count} {what}. Choose from {', '.join(divisors)}.")
