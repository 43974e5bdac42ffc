"""The `train`, `eval` and `checkpoint` blocks."""

import math
from dataclasses import dataclass
from typing import Any

from trainers.config.keys import NOT_NEGATIVE, POSITIVE, Condition, Effect, Names, Rule, Syntax, key, one_of

_IS_EVALUATION = Condition("the `evaluate` command", lambda config: config.command == "evaluate")
_IS_SCORED = Condition("a reward", lambda config: config.algo.needs.reward or config.eval.reward)


@dataclass
class TrainConfig:
    steps: int | None = key(
        None,
        "The run takes this many steps. Each is one batch, which in RL is a rollout and its updates.",
        valid=POSITIVE,
        effect=Effect.LENGTH,
        is_common=True,
    )
    epochs: float | None = key(
        None,
        "The run passes over the data this often, whatever a preset's train.steps. With no length, it does so once.",
        valid=POSITIVE,
        effect=Effect.LENGTH,
    )
    tokens: float | None = key(
        None,
        "The run ends with the step that reaches this many tokens, such as 2e9, whatever a preset's train.steps.",
        valid=Rule("a whole number above 0", lambda tokens: tokens > 0 and tokens % 1 == 0),
        needs="documents",
        effect=Effect.LENGTH,
    )
    stage_from: str | None = key(
        None,
        "The run is a later stage of this checkpoints/step-N, or of this run's newest. It keeps the weights, the "
        "optimizer's state and each source's place.",
        needs="documents",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
    )
    batch_size: int = key(32, "A step takes this many rows or prompts, over all ranks.", valid=POSITIVE, is_common=True)
    mini_batch_size: int | None = key(
        None,
        "An update takes this many prompts. By default it takes the whole batch.",
        valid=POSITIVE,
        at_most="train.batch_size",
        needs="sampler",
    )
    micro_tokens: int = key(
        "${hw.micro_tokens}",
        "One forward pass on a rank takes at most this many tokens. It bounds memory, and never changes the result.",
        valid=NOT_NEGATIVE,
        needs="language_model",
        effect=Effect.PLACEMENT,
        is_common=True,
    )
    micro_rows: int = key(
        8, "One forward pass of your own module takes this many rows.", valid=POSITIVE, needs="own_module"
    )
    precision: str = key(
        "auto",
        "The model computes in this precision, over fp32 master weights. `auto` is bf16 where that is native.",
        valid=one_of("auto", "fp32", "bf16", "fp16"),
    )
    tf32: bool = key(False, "Allow TF32, or Ascend's HF32, in fp32 products.")
    max_skipped: int = key(
        5,
        "The run stops after this many updates in a row are skipped, for memory or for a gradient that is not finite.",
        valid=POSITIVE,
    )

    @property
    def length_key(self) -> str:
        """The key that says when this run ends."""
        if self.tokens:
            return "train.tokens"
        return "train.steps" if self.steps else "train.epochs"


@dataclass
class EvalConfig:
    every: int = key(
        0,
        "Evaluate every this many steps. 0 evaluates only before the first and after the last.",
        valid=NOT_NEGATIVE,
        is_common=True,
    )
    samples: int = key(
        1, "Each held-out prompt gets this many responses.", valid=POSITIVE, needs="sampler", effect=Effect.MEASURE
    )
    temperature: float | None = key(
        None,
        "The temperature of those responses. By default it is 0 for one sample, and otherwise rollout.temperature.",
        valid=NOT_NEGATIVE,
        needs="sampler",
        requires=_IS_SCORED,
        effect=Effect.MEASURE,
    )
    max_rows: int | None = key(
        None, "Evaluate on at most this many of the held-out rows of each set.", valid=POSITIVE, effect=Effect.MEASURE
    )
    sets: dict[str, Any] = key(
        {},
        "Further held-out sets, as {NAME:PATH,...}. Each is given as data.eval is under data=file, and is logged as "
        "eval/NAME/.",
        needs="language_model",
        effect=Effect.MEASURE,
        syntax=Syntax.TEXT_OR_LIST,
        names=Names.SOURCES,
    )
    by: str | None = key(
        None,
        "The held-out scores are also logged for each value of this column, as eval/by/VALUE/.",
        needs="chat",
        syntax=Syntax.TEXT,
    )
    reward: dict[str, Any] = key(
        {},
        "This reward alone scores the held-out responses. It has the keys of `reward`, as in eval.reward.name=math.",
        needs="sampler",
        effect=Effect.MEASURE,
    )
    pass_score: float | None = key(
        None,
        "A held-out response with at least this score is right, so that any reward gives an accuracy and pass@k.",
        valid=Rule("a finite number", math.isfinite),
        needs="sampler",
        requires=_IS_SCORED,
        effect=Effect.MEASURE,
    )
    checkpoint: str | None = key(
        None,
        "`evaluate` scores this checkpoints/step-N of a run.",
        requires=_IS_EVALUATION,
        syntax=Syntax.TEXT,
    )
    keep_step: bool = key(
        False,
        "`evaluate` logs under the checkpoint's step, and tells rewards that step. `evaluate RUN` sets this.",
        requires=_IS_EVALUATION,
        effect=Effect.PLACEMENT,
    )


@dataclass
class CheckpointConfig:
    every: int = key(
        50,
        "Save every this many steps. 0 saves only after the last.",
        valid=NOT_NEGATIVE,
        effect=Effect.PLACEMENT,
        is_common=True,
    )
    every_minutes: float | None = key(
        30.0,
        "Also save after the first step that ends this long after the last save. null is off.",
        valid=POSITIVE,
        effect=Effect.PLACEMENT,
    )
    keep: int = key(2, "This many of the newest checkpoints stay.", valid=POSITIVE)
    keep_every: int | None = key(
        None, "Each step that is a multiple of this is saved too, and its checkpoint stays.", valid=POSITIVE
    )
    best: str | None = key(
        None,
        "The best model by this held-out metric, such as eval/accuracy, is kept in best/.",
        valid=Rule("a metric that begins with eval/", lambda metric: metric.startswith("eval/")),
        requires=Condition("data.eval", lambda config: config.has_held_out),
    )
    best_goal: str | None = key(
        None,
        "The direction of that metric. The built-in metrics know theirs.",
        valid=one_of("maximize", "minimize"),
        requires=Condition("checkpoint.best", lambda config: config.checkpoint.best),
    )

    def keeps_for_good(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0
