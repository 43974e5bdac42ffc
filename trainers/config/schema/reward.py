"""The `reward` block."""

from dataclasses import dataclass
from typing import Any

from trainers.config.keys import (
    FRACTION,
    MISSING,
    NOT_NEGATIVE,
    POSITIVE,
    Condition,
    Effect,
    Names,
    Syntax,
    key,
    one_of,
)


def _under(reward: str) -> Condition:
    return Condition(f"reward={reward}", lambda config: config.reward.name == reward)


_MAY_WAIT = Condition("reward=python, http or mix", lambda config: config.reward.name in ("python", "http", "mix"))


@dataclass
class RewardConfig:
    name: str = key(
        MISSING,
        "`reward=` sets this kind of reward.",
        valid=one_of("math", "python", "http", "model", "mix"),
        effect=Effect.MEASURE,
    )
    function: str | None = key(
        None,
        "Your reward function, as FILE.py:NAME or module:NAME.",
        requires=_under("python"),
        effect=Effect.MEASURE,
        names=Names.CODE,
        is_common=True,
    )
    url: str | None = key(
        None,
        "The address of an OpenRLHF reward server.",
        requires=_under("http"),
        effect=Effect.MEASURE,
        syntax=Syntax.TEXT,
    )
    path: str | None = key(
        None,
        "The hub id or folder of a sequence classifier.",
        requires=_under("model"),
        effect=Effect.MEASURE,
        names=Names.PATH,
    )
    label: str | None = key(
        None, "The class to reward, if the classifier has several.", requires=_under("model"), effect=Effect.MEASURE
    )
    timeout_seconds: float = key(60.0, "A call times out when no call has been answered for this long.", valid=POSITIVE)
    concurrency: int = key(
        256,
        "A rank has at most this many calls or requests in flight at once.",
        valid=POSITIVE,
        requires=_MAY_WAIT,
        effect=Effect.PLACEMENT,
    )
    thread_safe: bool | None = key(
        None,
        "With true, a sync function's calls run in threads. With false, a function's calls never overlap. With null, "
        "they overlap while they wait, unless they are seen to share state.",
        requires=Condition("reward=python or mix", lambda config: config.reward.name in ("python", "mix")),
        effect=Effect.PLACEMENT,
    )
    retries: int = key(
        4,
        "A call that a server refuses, or that loses its connection, is tried again this often.",
        valid=NOT_NEGATIVE,
        requires=_MAY_WAIT,
    )
    max_failed: float = key(
        0.05, "The reward may fail on this share of responses before the run is saved and stopped.", valid=FRACTION
    )
    parts: dict[str, Any] = key(
        {},
        "The parts of a mix, by name. Each has the keys of this block.",
        requires=_under("mix"),
        effect=Effect.MEASURE,
    )
    weight: float = key(
        1.0, "The weight of a part in its mix.", requires=Condition("a place in reward.parts", lambda _: False)
    )
    is_fallback: bool = key(
        False,
        "Score only the episodes to which no environment or agent gives a reward. Any `reward=` turns this off.",
        effect=Effect.PLACEMENT,  # Earlier releases lack it, and their runs must resume without a notice.
    )

    @property
    def is_default(self) -> bool:
        """Whether nobody has chosen a reward, by `reward=` or by `reward.name`."""
        return self.is_fallback and self.name == "math"
