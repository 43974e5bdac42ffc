"""The `engine` block."""

from dataclasses import dataclass

from trainers.config.keys import MISSING, POSITIVE, Condition, Names, Rule, Syntax, has_own_class, key

_ADJUSTABLE = ("train.micro_tokens", "model.gradient_checkpointing")

_ZERO = Condition(
    "engine=zero1, zero2 or zero3", lambda config: config.engine.name.startswith("zero") or has_own_class(config.engine)
)
_MESH = Condition("engine=mesh", lambda config: config.engine.name == "mesh" or has_own_class(config.engine))


@dataclass
class EngineConfig:
    name: str = key(MISSING, "`engine=` sets this label.")
    _target_: str = key(MISSING, "A subclass of trainers.engines.base.Engine.", names=Names.CODE)
    adjustable: list[str] = key(
        [],
        "engine=auto may change these keys before it turns to offload. One that you set is left as it is.",
        valid=Rule(f"a list from {', '.join(_ADJUSTABLE)}", lambda names: set(names) <= set(_ADJUSTABLE)),
        requires=Condition("engine=auto", lambda config: config.engine.name == "auto"),
    )
    offload: bool = key(False, "Keep the optimizer on the host, and under zero3 the weights too.", requires=_ZERO)
    deepspeed_json: str | None = key(None, "A DeepSpeed config file.", requires=_ZERO, syntax=Syntax.TEXT)
    tp: int = key(1, "This many ranks share each layer, by tensor parallelism.", valid=POSITIVE, requires=_MESH)
    pp: int = key(1, "The pipeline has this many stages.", valid=POSITIVE, requires=_MESH)
    cp: int = key(
        1, "This many of the data-parallel ranks share the tokens of each pack.", valid=POSITIVE, requires=_MESH
    )
    ep: int = key(
        1, "This many of the data-parallel ranks share the experts of each layer.", valid=POSITIVE, requires=_MESH
    )
    sp: bool = key(
        False,
        "Sequence parallelism: between a layer's blocks, each tensor-parallel rank holds only a part of the tokens.",
        requires=Condition("an engine.tp above 1", lambda config: config.engine.tp > 1),
    )

    @property
    def shards_weights(self) -> bool:
        """Whether no rank has the whole model."""
        return self.name in ("zero3", "mesh")
