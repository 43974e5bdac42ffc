"""The `optim` block."""

from dataclasses import dataclass

from trainers.config.keys import MISSING, NOT_NEGATIVE, POSITIVE, Condition, Effect, Rule, key, one_of


def _are_betas(betas: list[float]) -> bool:
    return len(betas) == 2 and all(0 <= beta < 1 for beta in betas)


def _is_warmup(warmup: float) -> bool:
    return warmup >= 0 and (warmup < 1 or warmup % 1 == 0)


@dataclass
class OptimConfig:
    name: str = key(MISSING, "`optim=` sets this name.", valid=one_of("adamw", "adamw_8bit"), effect=Effect.IDENTITY)
    lr: float = key("${algo.default_lr}", "The highest learning rate.", valid=NOT_NEGATIVE, is_common=True)
    betas: list[float] = key(
        [0.9, 0.999], "The decay rates of Adam's moments.", valid=Rule("two numbers from 0 to below 1", _are_betas)
    )
    eps: float = key(1e-8, "Adam adds this to its denominator.", valid=POSITIVE)
    weight_decay: float = key(0.0, "Matrices decay at this rate. Biases and norms do not decay.", valid=NOT_NEGATIVE)
    max_grad_norm: float = key(1.0, "The gradient is clipped to this norm. 0 is off.", valid=NOT_NEGATIVE)
    schedule: str = key(
        "constant", "How the learning rate changes from step to step.", valid=one_of("constant", "linear", "cosine")
    )
    warmup: float = key(
        0.0,
        "The learning rate rises over this many steps, or if it is below 1, over this share of the run.",
        valid=Rule("whole steps, or a fraction below 1", _is_warmup),
    )
    min_lr: float = key(
        0.0,
        "The schedule ends at this learning rate.",
        valid=NOT_NEGATIVE,
        at_most="optim.lr",
        requires=Condition("optim.schedule=linear or cosine", lambda config: config.optim.schedule != "constant"),
    )
