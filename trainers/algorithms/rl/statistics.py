"""Metrics of graded groups.

A figure means what its name says: no failure or skip makes one look better. So a response without a score is never
left out of a mean. It counts as wrong, and as 0 or the lowest score of the run so far, whichever is lower. The same
holds for each part. Nothing can be known of a response that would have scored below all others, so failures are
also limited, in failures.py.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from trainers.algorithms.held_out import Mean
from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.group import EpisodeSummary, Group
from trainers.rewards.base import Grade

VERDICT_PARTS = ("acc", "accuracy")  # In these parts a reward says what is right, as verl's rewards do.


@dataclasses.dataclass(frozen=True)
class ScoreRange:
    """What a run has seen of its reward. Checkpoints store these fields by name."""

    floor: float = 0.0  # A response without a score counts as this.
    part_floors: dict[str, float] = dataclasses.field(default_factory=dict)  # It has only those below 0.
    is_binary: bool = True  # All scores have been 0 or 1.

    def including(self, groups: Sequence[Group]) -> "ScoreRange":
        """Return the range once it has also seen these groups."""
        scores = {grade.score for grade in _grades(groups) if grade.has_score}
        part_floors = dict(self.part_floors)
        for grade in _grades(groups):
            for name, value in grade.parts.items():
                if -math.inf < value < part_floors.get(name, 0.0):
                    part_floors[name] = value
        return ScoreRange(
            floor=min([self.floor, *scores]),
            part_floors=part_floors,
            is_binary=self.is_binary and scores <= {0, 1},
        )

    def counted(self, group: Group) -> np.ndarray:
        """Return the group's scores as means count them."""
        return group.with_default_score(self.floor).scores


def score_metrics(groups: Sequence[Group], score_range: ScoreRange, mix_parts: Sequence[str]) -> dict[str, float]:
    """Return the metrics of all the groups that a step has sampled. `score_range` includes them."""
    graded = [grade for grade in _grades(groups) if not grade.is_dropped]
    unscored = [grade for grade in graded if not grade.has_score]
    metrics = {
        "sampling/score": _mean_score(groups, score_range),
        "reward/zero_std_fraction": float(np.mean([not is_informative(group.scores) for group in groups])),
        "reward/failures": len(unscored),
        "reward/not_applicable": sum(not grade.failure for grade in unscored),
    }
    for name in mix_parts:
        metrics[f"reward/failures/{name}"] = sum(name in grade.failed_parts for grade in graded)
    return metrics | _mean_parts("reward/parts", groups, score_range)


def tool_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return the counts of all the groups that have finished in a step. A dropped episode counts as a failure too."""
    episodes = _episodes(groups)
    return {
        "tools/calls": sum(episode.calls for episode in episodes),
        "tools/failures": sum(episode.failed_calls or episode.is_dropped for episode in episodes),
        "tools/use": tool_use(groups),
        "rollout/turns": float(np.mean([episode.turns for episode in episodes])),
    }


def tool_use(groups: Sequence[Group]) -> float:
    """Return the share of episodes in which a call has worked."""
    episodes = _episodes(groups)
    return float(np.mean([episode.calls > episode.failed_calls and not episode.is_dropped for episode in episodes]))


def staleness(groups: Sequence[Group]) -> float:
    """Return how many steps ago the model's tokens were drawn, on average."""
    episodes = _episodes(groups)
    tokens = sum(episode.own_tokens for episode in episodes)
    return sum(episode.stale_token_steps for episode in episodes) / max(tokens, 1)


def length_metrics(groups: Sequence[Group]) -> dict[str, float]:
    if not groups:
        return {"tokens": 0}
    episodes = _episodes(groups)
    sizes = [size for episode in episodes for size in episode.sizes]
    prompt_lengths = np.array([size.prompt_tokens for size in sizes])
    response_lengths = np.array([size.response_tokens for size in sizes])
    return {
        "tokens": int(prompt_lengths.sum() + response_lengths.sum()),
        **mean_min_max("prompt_length", prompt_lengths),
        **mean_min_max("response_length", response_lengths),
        "rollout/truncated_fraction": float(np.mean([episode.is_truncated for episode in episodes])),
    }


def verdicts(groups: Sequence[Group], scores_are_verdicts: bool, pass_score: float | None) -> np.ndarray | None:
    """Return whether each response is right, as [rows, samples], or None if nothing tells."""
    scores = np.array([group.scores for group in groups])
    if pass_score is not None:
        return scores >= pass_score
    grades = _grades(groups)
    for name in VERDICT_PARTS:
        values = {grade.parts.get(name) for grade in grades if grade.has_score}
        if values and values <= {0, 1}:
            return np.reshape([grade.has_score and grade.parts[name] == 1 for grade in grades], scores.shape)
    return scores == 1 if scores_are_verdicts else None


def held_out_means(groups: Sequence[Group], score_range: ScoreRange, is_right: np.ndarray | None) -> dict[str, Mean]:
    """Return the figures of an evaluation for each row. `score_range` includes the groups."""
    scores = np.array([score_range.counted(group) for group in groups])  # [rows, samples]
    samples = scores.shape[1]
    means = {}
    if is_right is not None:
        means["accuracy"] = Mean.of_rows(is_right.mean(axis=1))
    means["reward"] = Mean.of_rows(scores.mean(axis=1))
    for name in _part_names(groups):
        values = [_part_values(group.grades, name, score_range) for group in groups]
        means[f"parts/{name}"] = Mean(np.array(list(map(math.fsum, values))), np.array(list(map(len, values))))
    if samples == 1:
        return means

    powers_of_two = {2**power for power in range(samples.bit_length())}
    sizes = sorted(powers_of_two | {samples})
    if is_right is not None:
        means[f"avg@{samples}"] = means["accuracy"]
        means |= {f"pass@{k}": Mean.of_rows(best_of(k, is_right)) for k in sizes}
    return means | {f"best@{k}": Mean.of_rows(best_of(k, scores)) for k in sizes if k > 1}


def best_of(k: int, scores: np.ndarray) -> np.ndarray:
    """Return the mean, over all choices of k of a row's samples, of the best score. `scores` is [rows, samples].

    For scores of 0 and 1 this is pass@k without bias (Chen et al. 2021).
    """
    samples = scores.shape[1]
    # A sample is the best of those choices whose other k - 1 samples all come before it in the order.
    shares = [math.comb(lower, k - 1) / math.comb(samples, k) for lower in range(samples)]
    return np.sort(scores, axis=1) @ np.array(shares)


def mean_min_max(name: str, values: np.ndarray) -> dict[str, float]:
    return {
        f"{name}/mean": float(values.mean()),
        f"{name}/min": values.min().item(),
        f"{name}/max": values.max().item(),
    }


def _episodes(groups: Sequence[Group]) -> list[EpisodeSummary]:
    return [episode for group in groups for episode in group.episodes]


def _grades(groups: Sequence[Group]) -> list[Grade]:
    return [grade for group in groups for grade in group.grades]


def _mean_score(groups: Sequence[Group], score_range: ScoreRange) -> float:
    return float(np.concatenate([score_range.counted(group) for group in groups]).mean())


def _mean_parts(prefix: str, groups: Sequence[Group], score_range: ScoreRange) -> dict[str, float]:
    grades = _grades(groups)
    return {f"{prefix}/{name}": float(np.mean(_part_values(grades, name, score_range))) for name in _part_names(groups)}


def _part_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for grade in _grades(groups) for name in grade.parts))


def _part_values(grades: Sequence[Grade], name: str, score_range: ScoreRange) -> list[float]:
    """Return the part's value for the responses that it applies to, or would have but for a failure."""
    floor = score_range.part_floors.get(name, 0.0)
    return [grade.parts.get(name, floor) for grade in grades if name in grade.parts or _may_have_lost(grade, name)]


def _may_have_lost(grade: Grade, name: str) -> bool:
    """Return whether a failure may be why the grade lacks the part."""
    if grade.failed_parts:
        return any(f"{name}/".startswith(f"{part}/") for part in grade.failed_parts)
    return grade.failure is not None
