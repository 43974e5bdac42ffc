"""Metrics of scored groups.

A figure means what its name says: no failure or skip makes one look better. So a response without a score is never
left out of a mean. It counts as wrong, and as 0 or the lowest score of the run so far, whichever is lower. The same
holds for each part. Nothing can be known of a response that would have scored below all others, so failures are
also limited, in failures.py.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.rollouts import Group
from trainers.rewards.base import Grade

VERDICT_PARTS = ("acc", "accuracy")  # In which a reward says what is right, as verl's do.


@dataclasses.dataclass(frozen=True)
class ScoreRange:
    """What a run has seen of its reward."""

    floor: float = 0.0  # What a response without a score counts as.
    part_floors: dict[str, float] = dataclasses.field(default_factory=dict)  # Those below 0.
    is_binary: bool = True  # All scores have been 0 or 1.

    def including(self, groups: Sequence[Group]) -> "ScoreRange":
        scores = {grade.score for grade in _grades(groups) if grade.has_score}
        part_floors = dict(self.part_floors)
        for grade in _grades(groups):
            for name, value in grade.parts.items():
                if -math.inf < value < part_floors.get(name, 0.0):
                    part_floors[name] = value
        return ScoreRange(min([self.floor, *scores]), part_floors, self.is_binary and scores <= {0, 1})

    def counted(self, group: Group) -> np.ndarray:
        """Return the group's scores as means count them."""
        return np.where(np.isnan(group.scores), self.floor, group.scores)


def sampled(groups: Sequence[Group], seen: ScoreRange, mix_parts: Sequence[str]) -> dict[str, float]:
    """Return the metrics of all the groups that a step has sampled. `seen` includes them."""
    graded = [grade for grade in _grades(groups) if not grade.is_dropped]
    return {
        "sampling/score": _mean_score(groups, seen),
        "reward/zero_std_fraction": float(np.mean([not is_informative(group.scores) for group in groups])),
        "reward/failures": sum(not grade.has_score for grade in graded),
        "reward/not_applicable": sum(not (grade.has_score or grade.failure) for grade in graded),
        **{f"reward/failures/{name}": sum(name in grade.failed_parts for grade in graded) for name in mix_parts},
        **_mean_parts("reward/parts", groups, seen),
    }


def tools(groups: Sequence[Group]) -> dict[str, float]:
    return {
        "tools/calls": sum(group.tool_calls for group in groups),
        "tools/failures": sum(grade.is_dropped for grade in _grades(groups)),
    }


def held_out(groups: Sequence[Group], seen: ScoreRange, are_verdicts: bool) -> dict[str, float]:
    """`seen` includes the groups. Where scores `are_verdicts`, and are all 0 or 1, they say what is right."""
    metrics = {
        "eval/reward": _mean_score(groups, seen),
        **_mean_parts("eval/parts", groups, seen),
        "eval/failures": sum(not grade.has_score for grade in _grades(groups)),
    }
    verdicts = _verdicts(_grades(groups), are_verdicts and seen.is_binary)
    if verdicts is None:
        return metrics
    accuracy, count = float(np.mean(verdicts)), len(groups[0].grades)
    if count > 1:
        right = np.reshape(verdicts, (-1, count)).sum(axis=1).tolist()
        sizes = sorted({count, *(2**power for power in range(count.bit_length()))})
        metrics |= {f"eval/avg@{count}": accuracy, **{f"eval/pass@{k}": pass_at(k, count, right) for k in sizes}}
    return {"eval/accuracy": accuracy} | metrics


def pass_at(k: int, samples: int, right: Sequence[int]) -> float:
    """The chance that k of a prompt's samples include a right one, without bias (Chen et al. 2021)."""
    return float(np.mean([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right]))


def spread(name: str, values: np.ndarray) -> dict[str, float]:
    if not len(values):
        return {}
    return {
        f"{name}/mean": float(values.mean()),
        f"{name}/min": values.min().item(),
        f"{name}/max": values.max().item(),
    }


def lengths(groups: Sequence[Group]) -> dict[str, float]:
    if not groups:
        return {"tokens": 0}
    samples = [(len(g.prompt.ids), len(r.ids), r.truncated) for g in groups for r in g.responses]
    prompts, responses, truncated = np.array(samples).T
    return {
        "tokens": int(prompts.sum() + responses.sum()),
        **spread("prompt_length", prompts),
        **spread("response_length", responses),
        "rollout/truncated_fraction": float(truncated.mean()),
    }


def _grades(groups: Sequence[Group]) -> list[Grade]:
    return [grade for group in groups for grade in group.grades]


def _verdicts(grades: Sequence[Grade], scores_are_verdicts: bool) -> list[bool] | None:
    """Return whether each response is right, if the reward tells."""
    for name in VERDICT_PARTS:
        told = {grade.parts.get(name) for grade in grades if grade.has_score}
        if told and told <= {0, 1}:
            return [grade.has_score and grade.parts[name] == 1 for grade in grades]
    return [grade.score == 1 for grade in grades] if scores_are_verdicts else None


def _mean_score(groups: Sequence[Group], seen: ScoreRange) -> float:
    return float(np.concatenate([seen.counted(group) for group in groups]).mean())


def _mean_parts(prefix: str, groups: Sequence[Group], seen: ScoreRange) -> dict[str, float]:
    """Each is over the responses that it applies to, and those that it may have applied to but for a failure."""
    grades, means = _grades(groups), {}
    for name in dict.fromkeys(name for grade in grades for name in grade.parts):
        floor = seen.part_floors.get(name, 0.0)
        counted = [grade for grade in grades if name in grade.parts or _may_have_lost(grade, name)]
        means[f"{prefix}/{name}"] = float(np.mean([grade.parts.get(name, floor) for grade in counted]))
    return means


def _may_have_lost(grade: Grade, name: str) -> bool:
    if grade.failed_parts:
        return any(f"{name}/".startswith(f"{part}/") for part in grade.failed_parts)
    return grade.failure is not None
