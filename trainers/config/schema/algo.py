"""The `algo` block."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainers.config.keys import (
    FRACTION,
    MISSING,
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Effect,
    Names,
    Notice,
    Rule,
    Syntax,
    block,
    has_own_class,
    has_target_form,
    key,
    one_of,
)
from trainers.config.schema.needs import KINDS, AlgoNeeds, expand_kind, kind_of, refuse_kind_with_own_needs

if TYPE_CHECKING:
    from trainers.config.schema import Config


def _has_one_update(config: "Config") -> bool:
    train = config.train
    return config.algo.epochs_per_rollout == 1 and train.mini_batch_size in (None, train.batch_size)


def _has_own_code(config: "Config") -> bool:
    algo = config.algo
    return has_own_class(algo) or has_target_form(algo.policy_loss) or bool(algo.advantage)


_ONE_UPDATE = Notice("with one update a step, since every ratio is 1 (see train.mini_batch_size)", _has_one_update)
_OWN_CODE = Condition(
    "an algo._target_ of your own, or a function as algo.policy_loss or algo.advantage", _has_own_code
)
_KL_TERM = Condition("an algo.kl_coef above 0", lambda config: config.algo.kl_coef)
_DYNAMIC_SAMPLING = Condition("algo.dynamic_sampling=true", lambda config: config.algo.dynamic_sampling)
_TWO_SIDED_CLIP = Condition(
    "algo.policy_loss=clip, or a function of your own",
    lambda config: config.algo.policy_loss != "cispo",
    only_if_typed=True,
)
_BUILT_IN_ADVANTAGE = Condition(
    "the built-in advantages (algo.advantage=null)", lambda config: not config.algo.advantage, only_if_typed=True
)
_SIMPO = Condition("algo.preference_loss=simpo", lambda config: config.algo.preference_loss == "simpo")
_NOT_SIMPO = Condition("an algo.preference_loss other than simpo", lambda config: not _SIMPO.is_met(config))


@dataclass
class AlgoConfig:
    name: str = key(MISSING, "The algorithm's name, in the plan and the run's folder.", effect=Effect.IDENTITY)
    kind: str | None = key(None, "A shorthand for the algo.needs of a built-in algorithm.", valid=one_of(*KINDS))
    needs: AlgoNeeds = block(AlgoNeeds, "What the algorithm needs, which decides the keys that apply.")
    _target_: str = key(
        MISSING, "A subclass of trainers.algorithms.base.Algorithm.", effect=Effect.IDENTITY, names=Names.CODE
    )
    options: dict[str, Any] = key(
        {},
        "The settings of your own algorithm. They also fill the keyword parameters of your own loss or advantage.",
        requires=_OWN_CODE,
    )
    default_lr: float = key(1e-6, "The default of optim.lr under this algorithm.")

    # The loss.
    policy_loss: str = key(
        "clip",
        "The loss of each token. A function of your own is f(log_probs, old_log_probs, advantages).",
        valid=Rule(
            "clip, cispo, FILE.py:NAME or module:NAME", lambda loss: loss in ("clip", "cispo") or has_target_form(loss)
        ),
        needs="sampler",
        names=Names.CODE,
    )
    entropy_coef: float = key(0.0, "The weight of an entropy bonus. 0 is off.", valid=NOT_NEGATIVE, needs="sampler")
    clip_low: float = key(
        0.2,
        "The ratio is clipped below at 1 minus this.",
        valid=FRACTION,
        needs="sampler",
        requires=_TWO_SIDED_CLIP,
        notice=_ONE_UPDATE,
    )
    clip_high: float = key(
        0.2, "The ratio is clipped above at 1 plus this.", valid=NOT_NEGATIVE, needs="sampler", notice=_ONE_UPDATE
    )
    clip_dual: float = key(
        3.0,
        "This caps the ratio where the advantage is negative.",
        valid=Rule("above 1", lambda cap: cap > 1),
        needs="sampler",
        requires=_TWO_SIDED_CLIP,
        notice=_ONE_UPDATE,
    )
    ratio: str = key(
        "token",
        "Each token has its own ratio, or a whole response has one.",
        valid=one_of("token", "sequence"),
        needs="sampler",
        notice=_ONE_UPDATE,
    )
    correction: str | None = key(
        None,
        "Importance weights for tokens that another policy drew: one for each token, or one for a whole response. "
        "By default it is `token` under rollout.step_tokens or rollout.importance_cap, and else `none`.",
        valid=one_of("none", "token", "sequence"),
        needs="sampler",
    )
    kl_coef: float = key(
        0.0,
        "The weight of the KL penalty. At 0 no reference model is loaded.",
        valid=NOT_NEGATIVE,
        needs=("sampler", "reference"),
    )
    kl_estimator: str = key(
        "k3",
        "The estimator of the KL term in the loss.",
        valid=one_of("k2", "k3"),
        needs="group_baseline",
        requires=_KL_TERM,
    )
    loss_aggregation: str = key(
        "token-mean",
        "How tokens are weighted, over the whole mini-batch.",
        valid=one_of("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"),
        needs="token_loss",
    )
    z_loss: float = key(
        0.0,
        "The weight of the squared log-partition, which keeps the logits from drifting. 0 is off.",
        valid=NOT_NEGATIVE,
        needs="documents",
    )

    # Advantages within a group.
    advantage: str | None = key(
        None,
        "A function f(rewards) of your own, which returns a group's advantages.",
        valid=Rule("FILE.py:NAME or module:NAME", has_target_form),
        needs="group_baseline",
        names=Names.CODE,
    )
    baseline: str = key(
        "mean",
        "A reward is compared with the mean of its group, or with that of the others in it.",
        valid=one_of("mean", "leave-one-out"),
        needs="group_baseline",
        requires=_BUILT_IN_ADVANTAGE,
    )
    scale_advantages: bool = key(
        True,
        "Divide advantages by the group's standard deviation.",
        needs="group_baseline",
        requires=_BUILT_IN_ADVANTAGE,
    )

    # Which samples are trained on, and how often.
    dynamic_sampling: bool = key(
        False, "Drop groups whose scores are all equal, and sample more.", needs=("sampler", "reward")
    )
    max_sampling_rounds: int = key(
        10,
        "A step looks through at most this many batches of prompts.",
        valid=POSITIVE,
        needs=("sampler", "reward"),
        requires=_DYNAMIC_SAMPLING,
    )
    max_empty_steps: int = key(
        3,
        "Stop after this many steps in a row with no group whose scores differ.",
        valid=POSITIVE,
        needs=("sampler", "reward"),
        requires=_DYNAMIC_SAMPLING,
    )
    max_cut_steps: int = key(
        5,
        "Stop after this many steps in a row that teach nothing because every response was cut off. 0 is off.",
        valid=NOT_NEGATIVE,
        needs="sampler",
    )
    overlong_buffer: int = key(
        0,
        "Penalize responses that use this many last tokens of rollout.max_new_tokens. DAPO takes a fifth. 0 is off.",
        valid=NOT_NEGATIVE,
        at_most="rollout.max_new_tokens",
        needs=("sampler", "reward"),
        effect=Effect.MEASURE,
    )
    mask_truncated: bool = key(False, "Responses that were cut off get no loss.", needs="sampler")
    epochs_per_rollout: int = key(1, "A step passes over its samples this often.", valid=POSITIVE, needs="sampler")

    # The critic.
    gamma: float = key(1.0, "The discount for each token.", valid=FRACTION, needs="critic")
    lam: float = key(1.0, "The lambda of generalized advantage estimation.", valid=FRACTION, needs="critic")
    clip_value: float = key(
        0.5,
        "A value may move this far in a step.",
        valid=Rule("above 0", lambda distance: distance > 0),
        needs="critic",
        notice=_ONE_UPDATE,
    )
    kl_target: float | None = key(
        None,
        "With this, algo.kl_coef adapts so as to reach this KL for each token.",
        valid=POSITIVE,
        needs="critic",
        requires=_KL_TERM,
    )
    kl_horizon: int = key(
        10_000,
        "The horizon of that adaptation, in samples. The longer it is, the slower algo.kl_coef moves.",
        valid=POSITIVE,
        needs="critic",
        requires=Condition("algo.kl_target", lambda config: config.algo.kl_target),
    )
    critic_path: str | None = key(
        None,
        "The critic starts from this model, or by default from the policy.",
        needs="critic",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
    )
    critic_lr: float | None = key(
        None, "The critic's learning rate. By default it is 10 times optim.lr.", valid=POSITIVE, needs="critic"
    )
    critic_warmup: int = key(0, "In this many first steps only the critic learns.", valid=NOT_NEGATIVE, needs="critic")

    # Preferences.
    beta: float = key(
        0.1,
        "The beta of DPO and KTO. A higher one keeps the model closer to the reference.",
        valid=POSITIVE,
        needs="implicit_reward",
        effect=Effect.MEASURE,
    )
    preference_loss: str = key(
        "sigmoid",
        "The loss of a pair. `simpo` needs no reference model.",
        valid=one_of("sigmoid", "ipo", "simpo"),
        needs=("pairs", "implicit_reward"),
        effect=Effect.MEASURE,
    )
    simpo_gamma: float = key(
        0.5,
        "The margin that SimPO asks for.",
        valid=NOT_NEGATIVE,
        needs=("pairs", "implicit_reward"),
        requires=_SIMPO,
        effect=Effect.MEASURE,
    )
    reference_path: str | None = key(
        None,
        "The hub id or folder of the reference model. By default it is the model that training starts from.",
        needs="implicit_reward",
        requires=_NOT_SIMPO,
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
    )
    desirable_weight: float = key(
        1.0, "The weight of a good row.", valid=POSITIVE, needs="labels", effect=Effect.MEASURE
    )
    undesirable_weight: float = key(
        1.0, "The weight of a bad row.", valid=POSITIVE, needs="labels", effect=Effect.MEASURE
    )
    center_coef: float = key(
        0.0,
        "The weight of the squared sum of a pair's scores, which keeps them near zero.",
        valid=NOT_NEGATIVE,
        needs="score_head",
        effect=Effect.MEASURE,
    )

    # Distillation.
    teacher: str | None = key(
        None,
        "The hub id or folder of the teacher, which must have the student's vocabulary.",
        needs="teacher",
        effect=Effect.IDENTITY,
        syntax=Syntax.TEXT,
        names=Names.PATH,
    )
    reward_coef: float = key(
        1.0,
        "The weight of the reward's advantage, beside the teacher's. At 0 the reward is only reported.",
        valid=NOT_NEGATIVE,
        needs=("teacher", "reward"),
    )

    def __post_init__(self) -> None:
        refuse_kind_with_own_needs(self.kind, self.needs)
        self.needs = expand_kind(self.kind, self.needs)
        self.kind = self.kind or kind_of(self.needs)  # Users' code may read it.

    @property
    def needs_scores(self) -> bool:
        """Whether a response without a score teaches nothing. A teacher has something to say of any."""
        return self.needs.reward and not self.teacher

    @property
    def frozen_roles(self) -> list[str]:
        """The frozen roles that this run loads."""
        is_unread = not self.kl_coef if self.needs.sampler else self.preference_loss == "simpo"
        return [role for role in self.needs.frozen if not (role == "reference" and is_unread)]

    @property
    def frozen_paths(self) -> dict[str, str]:
        """Of those, the ones that come from files of their own, with their hub ids or folders."""
        paths = {"reference": self.reference_path, "teacher": self.teacher}
        return {role: path for role, path in paths.items() if path and role in self.frozen_roles}
