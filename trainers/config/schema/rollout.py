"""The `rollout` block."""

from dataclasses import dataclass
from typing import Any

from trainers.config.keys import (
    MISSING,
    POSITIVE,
    Condition,
    Effect,
    Names,
    Rule,
    Syntax,
    has_own_class,
    has_target_form,
    key,
)

_TURNS = Condition("rollout.tools, rollout.environment or rollout.agent", lambda config: config.rollout.has_turns)
_REPLIES = Condition(
    "rollout.tools or rollout.environment", lambda config: config.rollout.tools or config.rollout.environment
)
_CORRECTION = Condition(
    "an algo.correction other than none", lambda config: config.algo.correction != "none", only_if_typed=True
)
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
        "A response has at most this many tokens. Tools' results and an environment's replies count among them.",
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
    stop: list[str] = key(
        [],
        "A turn also ends with the token that completes one of these strings, which stays in the response.",
        valid=Rule("a list of texts that are not empty", all),
        effect=Effect.MEASURE,
        syntax=Syntax.TEXT_LIST,
    )

    # Episodes of several turns.
    tools: list[str] = key(
        [],
        "The model may call these typed functions, which have docstrings and are sync or async.",
        valid=Rule("a list of FILE.py:NAME or module:NAME", lambda targets: all(map(has_target_form, targets))),
        effect=Effect.MEASURE,
        syntax=Syntax.TEXT_LIST,
        names=Names.CODE,
    )
    environment: str | None = key(
        None,
        "A class whose public methods are tools, a dict of such classes, or a function that answers the model's turns.",
        effect=Effect.MEASURE,
        names=Names.CODE,
    )
    agent: str | None = key(
        None,
        "Your own loop, `async def f(client, **row)`, which reaches the model through an OpenAI client.",
        valid=Rule("FILE.py:NAME or module:NAME", has_target_form),
        effect=Effect.MEASURE,
        names=Names.CODE,
    )
    max_turns: int = key(
        4,
        "The model takes at most this many turns in one episode.",
        valid=Rule("2 or more", lambda turns: turns > 1),
        requires=_TURNS,
        effect=Effect.MEASURE,
    )
    max_reply_tokens: int = key(
        256,
        "Each result of a tool, or reply of an environment, is cut to this many tokens.",
        valid=POSITIVE,
        requires=_REPLIES,
        effect=Effect.MEASURE,
    )
    tool_timeout_seconds: float = key(
        60.0,
        "One call of a tool or an environment may take this long, and so may an agent between two requests.",
        valid=POSITIVE,
        requires=_TURNS,
    )

    # Partial rollouts.
    step_tokens: int | None = key(
        None,
        "A response grows by at most this many tokens in one step, and goes on in the next. Null is off.",
        valid=POSITIVE,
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
        None,
        "The weights of algo.correction are capped at this, or by default at 2. Setting it turns the correction on.",
        valid=POSITIVE,
        requires=_CORRECTION,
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

    @property
    def has_turns(self) -> bool:
        """Whether a user's code takes part in episodes."""
        return bool(self.tools or self.environment or self.agent)
