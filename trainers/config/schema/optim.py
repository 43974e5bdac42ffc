"""The `optim` block."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from trainers.config.keys import (
    MISSING,
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Effect,
    Names,
    Rule,
    block,
    has_target_form,
    key,
    one_of,
)

ADAM_BETAS = [0.9, 0.999]
ADAM_EPS = 1e-8

# Those of torch's optimizers that treat each element on its own.
_ELEMENTWISE = re.compile(r"torch\.optim[.:](SGD|ASGD|Adadelta|Adagrad|Adam|AdamW|Adamax|NAdam|RAdam|RMSprop|Rprop)")


def _are_betas(betas: list[float]) -> bool:
    return len(betas) == 2 and all(0 <= beta < 1 for beta in betas)


_STEPS_OR_SHARE = Rule("whole steps, or a fraction below 1", lambda size: size >= 0 and (size < 1 or size % 1 == 0))


@dataclass
class OptimNeeds:
    """What a launcher must know of an optimizer, without importing it. The defaults are AdamW's."""

    state_bytes: float = key(8.0, "The optimizer keeps this many bytes for each parameter.", valid=NOT_NEGATIVE)
    embedding_state_bytes: float = key(8.0, "The same, for the embedding.", valid=NOT_NEGATIVE)
    head_state_bytes: float = key(8.0, "The same, for a head that is not tied.", valid=NOT_NEGATIVE)
    whole_parameters: bool | None = key(
        None,
        "Shards would change the optimizer's result, so it runs only under engine=ddp. By default that is assumed of "
        "any optim._target_ but torch's elementwise optimizers.",
    )
    bitsandbytes: bool = key(False, "The optimizer runs on the kernels of bitsandbytes.")


# Release 0.1.0 knew this optimizer by its name alone, in users' files and in what it stored.
_NEEDS_OF_8BIT = OptimNeeds(state_bytes=2.0, head_state_bytes=2.0, bitsandbytes=True)


@dataclass
class OptimConfig:
    name: str = key(
        MISSING,
        "`optim=` sets this name.",
        valid=one_of("adamw", "adamw_8bit", "muon", "custom"),
        effect=Effect.IDENTITY,
    )
    needs: OptimNeeds = block(OptimNeeds, "What the optimizer needs, for planning a run.", effect=Effect.PLACEMENT)
    _target_: str | None = key(
        None,
        "A torch.optim.Optimizer to train with in place of AdamW.",
        valid=Rule("a class, as torch.optim.SGD or FILE.py:NAME", has_target_form),
        requires=Condition("optim=custom", lambda config: config.optim.name == "custom"),
        effect=Effect.IDENTITY,
        names=Names.CODE,
    )
    options: dict[str, Any] = key(
        {},
        "Further arguments of Muon or of optim._target_, such as `momentum`.",
        requires=Condition("optim=muon or an optim._target_", lambda config: config.optim.name in ("muon", "custom")),
        effect=Effect.IDENTITY,
    )
    lr: float = key("${algo.default_lr}", "The highest learning rate.", valid=NOT_NEGATIVE, is_common=True)
    betas: list[float] | None = key(
        ADAM_BETAS,
        "The decay rates of Adam's moments. Null leaves the optimizer its own, and is the default with optim._target_.",
        valid=Rule("two numbers from 0 to below 1", _are_betas),
    )
    eps: float | None = key(
        ADAM_EPS,
        "Adam adds this to its denominator. Null leaves the optimizer its own, and is the default with optim._target_.",
        valid=POSITIVE,
    )
    weight_decay: float = key(0.0, "Matrices decay at this rate. Biases and norms do not decay.", valid=NOT_NEGATIVE)
    max_grad_norm: float = key(1.0, "The gradient is clipped to this norm. 0 is off.", valid=NOT_NEGATIVE)
    schedule: str = key(
        "constant",
        "How the learning rate changes after the warm-up. `wsd` holds it, and lowers it linearly over optim.decay.",
        valid=one_of("constant", "linear", "cosine", "wsd"),
    )
    warmup: float = key(
        0.0,
        "The learning rate rises over this many steps, or if it is below 1, over this share of the run.",
        valid=_STEPS_OR_SHARE,
    )
    decay: float = key(
        0.1,
        "The learning rate falls over this many last steps, or if it is below 1, over this share of the run.",
        valid=_STEPS_OR_SHARE,
        requires=Condition("optim.schedule=wsd", lambda config: config.optim.schedule == "wsd"),
    )
    min_lr: float = key(
        0.0,
        "The schedule ends at this learning rate.",
        valid=NOT_NEGATIVE,
        at_most="optim.lr",
        requires=Condition("optim.schedule=linear, cosine or wsd", lambda config: config.optim.schedule != "constant"),
    )

    def __post_init__(self) -> None:
        if self._target_ and self.name == "adamw":  # A class replaces the default, with no need for optim=custom.
            self.name = "custom"
        if self.name == "adamw_8bit" and self.needs == OptimNeeds():
            self.needs = replace(_NEEDS_OF_8BIT)

    def drop_adam_defaults(self, typed: Collection[str]) -> None:
        """Leave a user's class its own `betas` and `eps`, unless those keys were typed or a file has changed them."""
        if self.name != "custom":
            return
        if self.betas == ADAM_BETAS and not any(name.startswith("optim.betas") for name in typed):
            self.betas = None
        if self.eps == ADAM_EPS and "optim.eps" not in typed:
            self.eps = None

    @property
    def adam_betas(self) -> tuple[float, float]:
        beta1, beta2 = self.betas or ADAM_BETAS
        return beta1, beta2

    @property
    def adam_eps(self) -> float:
        return self.eps or ADAM_EPS

    @property
    def needs_whole_parameters(self) -> bool:
        """Whether the optimizer must not be given shards. A class that is not known is assumed to be such."""
        if self.needs.whole_parameters is not None:
            return self.needs.whole_parameters
        return self._target_ is not None and not _ELEMENTWISE.fullmatch(self._target_)
