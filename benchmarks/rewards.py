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


def one_group_in_eight(completions: list[Any], book: list[int], **_: Any) -> list[float]:
    """Tell responses apart in few groups, so that the update is short where only the rollout is timed."""
    return distinct(completions) if book[0] % 8 == 0 else [0.0] * len(completions)
