"""Metrics of scored groups."""

import math
from collections.abc import Sequence

import numpy as np

from trainers.algorithms.rollouts import Group


def held_out(groups: Sequence[Group], are_verdicts: bool) -> dict[str, float]:
    """Where scores `are_verdicts`, one of 1 or more means that the response is right."""
    scores = np.array([group.scores for group in groups])
    metrics = {"eval/reward": float(np.nanmean(scores.ravel())), **mean_parts("eval/parts", groups)}
    if not are_verdicts:
        return metrics
    accuracy, count = float(np.mean(scores >= 1)), scores.shape[1]
    if count > 1:
        right = (scores >= 1).sum(axis=1).tolist()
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


def mean_parts(prefix: str, groups: Sequence[Group]) -> dict[str, float]:
    """Each over the responses that it applies to."""
    found = [parts for group in groups for parts in group.parts]
    names = dict.fromkeys(name for parts in found for name in parts)
    return {f"{prefix}/{name}": float(np.mean([parts[name] for parts in found if name in parts])) for name in names}
