"""The rewards of the benchmarks. Both trainers call the same ones."""

import re
from typing import Any


def distinct(completions: list[Any], **_: Any) -> list[float]:
    """Return rewards that differ within every group, whatever was sampled, so that no trainer can skip any work."""
    return [float(index % 2) for index in range(len(completions))]


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Return 1 where a completion's last number is the answer, and else 0."""
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[0]["content"]
        numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
        rewards.append(float(numbers[-1:] == [expected]))
    return rewards


def constant_but_first(completions: list[Any], **_: Any) -> list[float]:
    """Score all but one response alike, for a run in which only the rollout is timed."""
    return [float(index == 0) for index in range(len(completions))]
