"""The `rollout` block."""

from dataclasses import dataclass
from typing import Any

from trainers.config.keys import MISSING, POSITIVE, Condition, Effect, Names, Rule, has_own_class, key

_ENVIRONMENT = Condition("rollout.environment", lambda config: config.rollout.environment)
_VLLM = Condition("rollout=vllm", lambda config: config.rollout.name == "vllm")
_NOT_VLLM = Condition("rollout=builtin", lambda config: config.rollout.name != "vllm")
_TAKES_OPTIONS = Condition(
    "rollout=vllm or a rollout._target_ of your own",
    lambda config: config.rollout.name == "vllm" or has_own_class(config.rollout),
)


@dataclass
class RolloutConfig:
    name: str = key("builtin", "`rollout=` sets this label.")
    _target_: str = key(
        MISSING, "A trainers.rollout.base.Sampler, which is built from the config and the device.", names=Names.CODE
    )
    samples: int = key(8, "Each prompt gets this many responses.", valid=POSITIVE, is_common=True)
    max_new_tokens: int = key(
        512,
        "A response has at most this many tokens. An environment's replies count among them.",
        valid=POSITIVE,
        effect=Effect.MEASURE,
        is_common=True,
    )
    temperature: float = key(
        1.0,
        "The temperature of sampling, and of the log-probs that are trained.",
        valid=POSITIVE,
        effect=Effect.MEASURE,
    )
    top_p: float = key(
        1.0,
        "Draw from the likeliest tokens that hold this much probability.",
        valid=Rule("above 0 and at most 1", lambda mass: 0 < mass <= 1),
        effect=Effect.MEASURE,
    )
    top_k: int | None = key(
        None,
        "Draw from this many of the likeliest tokens.",
        valid=Rule("above 0, or null, 0 or -1 for no limit", lambda count: count >= -1),
        effect=Effect.MEASURE,
    )

    # Episodes of several turns.
    environment: str | None = key(
        None,
        "This function, as FILE.py:NAME or module:NAME, answers the model's turns.",
        effect=Effect.MEASURE,
        names=Names.CODE,
    )
    max_turns: int = key(
        4,
        "The model takes at most this many turns in one response.",
        valid=Rule("2 or more", lambda turns: turns > 1),
        requires=_ENVIRONMENT,
        effect=Effect.MEASURE,
    )
    max_reply_tokens: int = key(
        256,
        "Each of the environment's replies is cut to this many tokens.",
        valid=POSITIVE,
        requires=_ENVIRONMENT,
        effect=Effect.MEASURE,
    )
    tool_timeout_seconds: float = key(
        60.0, "One call of the environment may take this long.", valid=POSITIVE, requires=_ENVIRONMENT
    )

    # The sampler.
    dump: bool = key(False, "Write every sample to rollouts/.", effect=Effect.PLACEMENT)
    offload: bool = key(
        False, "The optimizer, critic and reference wait on the host while the actor samples.", effect=Effect.PLACEMENT
    )
    max_sequences: int = key(
        256, "A rank decodes at most this many sequences at once.", valid=POSITIVE, effect=Effect.PLACEMENT
    )
    kv_tokens: int | None = key(
        None,
        "A rank's KV cache holds this many tokens. By default the free memory decides.",
        valid=POSITIVE,
        requires=_NOT_VLLM,
        effect=Effect.PLACEMENT,
    )
    importance_cap: float | None = key(
        None, "Weigh each token by the trainer's probability of it over the sampler's, up to this cap.", valid=POSITIVE
    )
    tp: int = key(
        1, "This many ranks share one copy of vLLM's model.", valid=POSITIVE, requires=_VLLM, effect=Effect.PLACEMENT
    )
    memory_share: float = key(
        0.5,
        "vLLM takes this share of a device for its weights and KV cache.",
        valid=Rule("above 0 and below 1", lambda share: 0 < share < 1),
        requires=_VLLM,
        effect=Effect.PLACEMENT,
    )
    options: dict[str, Any] = key(
        {}, "These are further arguments of vllm.LLM, or the settings of your own sampler.", requires=_TAKES_OPTIONS
    )
