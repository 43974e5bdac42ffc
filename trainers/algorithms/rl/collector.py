"""Collects each step's batch of groups, and keeps the run's place in the stream of prompts."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainers.algorithms.rl import statistics
from trainers.algorithms.rl.failures import History, check_failures
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.prompts import PromptData
from trainers.algorithms.rl.rollouts import TRAIN_STREAM, Rollouts, require_finite
from trainers.algorithms.rl.selection import Selection, select_informative
from trainers.algorithms.rl.statistics import ScoreRange
from trainers.algorithms.rl.truncation import TruncationCheck
from trainers.config.errors import CannotLearn
from trainers.config.schema import Config
from trainers.engines.base import Engine
from trainers.rewards.scorers import describe
from trainers.rollout.base import Sampling

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """Checkpoints store these fields by name."""

    cursor: int = 0  # The next position in the stream of prompts.
    empty_steps: int = 0  # Steps in a row that kept no group.
    kept_fraction: float = 1.0  # The share of its groups that the last step kept.
    cut_steps: int = 0  # Steps in a row that were wasted because every response was cut off.
    failures: History = dataclasses.field(default_factory=list)


class BatchCollector:
    """Every rank sees every group, so all keep, skip and stop alike."""

    def __init__(self, config: Config, prompts: PromptData, rollouts: Rollouts, sampling: Sampling) -> None:
        self._config = config
        self._prompts = prompts
        self._rollouts = rollouts
        self._sampling = sampling
        self._truncation = TruncationCheck(config, has_stop_token=bool(sampling.stop_ids))
        self.progress = Progress()
        self.score_range = ScoreRange()  # It covers the training steps so far.

    def collect(
        self, engine: Engine, step: int, within_run: Callable[[range], range]
    ) -> tuple[Selection, dict[str, float]]:
        """Sample the step's batch, move past it, and return it with its metrics.

        Under dynamic sampling the batch can be short or empty. `within_run` ends positions with the last epoch.
        """
        cursor = self.progress.cursor
        positions = within_run(range(cursor, cursor + self._config.train.batch_size))
        batch_size = len(positions)
        seconds_before = self._rollouts.grader.part_seconds()

        with self._rollouts.open(engine, self._sampling, TRAIN_STREAM) as collect:

            def groups_at(wanted: range) -> list[Group]:
                return collect({position: self._prompts.stream[position] for position in wanted})

            if self._config.algo.dynamic_sampling:
                candidates = within_run(range(cursor, cursor + self._config.algo.max_sampling_rounds * batch_size))
                selection = select_informative(groups_at, candidates, batch_size, self.progress.kept_fraction)
            else:
                groups = groups_at(positions)
                selection = Selection(kept=groups, seen=groups)

        self._advance(selection)
        if len(selection.kept) < batch_size:
            outcome = "trains on a short batch" if selection.kept else "is skipped"
            counts = f"{len(selection.kept)} of {len(selection.seen)}"
            log.warning(f"Step {step} {outcome}: {counts} groups had scores that differ.")
        self._truncation.warn_once(selection.seen)
        return selection, self._metrics(selection, batch_size, seconds_before)

    def state(self) -> dict[str, Any]:
        # The range is stored under the reward's name, since a resume may choose another reward.
        score_ranges = {describe(self._config.reward): dataclasses.asdict(self.score_range)}
        return dataclasses.asdict(self.progress) | {"score_ranges": score_ranges}

    def load_state(self, state: dict[str, Any]) -> None:
        progress = dict(state)
        score_ranges = progress.pop("score_ranges", {})
        self.score_range = ScoreRange(**score_ranges.get(describe(self._config.reward), {}))
        self.progress = Progress(**progress)

    def _advance(self, selection: Selection) -> None:
        """Move past the groups that were seen, unless they show that the run cannot go on."""
        seen = selection.seen
        require_finite(seen)
        failures = check_failures(seen, self._config.reward.max_failed, self.progress.failures)
        self.score_range = self.score_range.including(seen)

        empty_steps = 0 if selection.kept else self.progress.empty_steps + 1
        cut_steps = self.progress.cut_steps + 1 if self._truncation.wastes_step(seen) else 0
        self._truncation.stop_if_hopeless(cut_steps, empty_steps)
        if empty_steps >= self._config.algo.max_empty_steps:
            mean_score = np.mean([self.score_range.counted(group) for group in seen])
            raise CannotLearn(
                f"For {empty_steps} steps in a row, all responses to a prompt had the same score (mean "
                f"{mean_score:.3g}): the task is too hard or too easy for this model. Check the reward, "
                "change the data, or raise rollout.samples or rollout.max_new_tokens."
            )
        self.progress = Progress(
            cursor=self.progress.cursor + len(seen),
            empty_steps=empty_steps,
            kept_fraction=len(selection.kept) / len(seen),
            cut_steps=cut_steps,
            failures=failures,
        )

    def _metrics(self, selection: Selection, batch_size: int, seconds_before: dict[str, float]) -> dict[str, float]:
        metrics = statistics.length_metrics(selection.kept) | {
            "global_batch_size": len(selection.kept),
            "epoch": self.progress.cursor / len(self._prompts.train),
            "n_samples_per_prompt": self._sampling.samples,
            "sampling/rounds": math.ceil(len(selection.seen) / batch_size),
            "sampling/kept_fraction": self.progress.kept_fraction,
        }
        metrics |= statistics.score_metrics(selection.seen, self.score_range, mix_parts=list(seconds_before))
        if self._config.rollout.environment:
            metrics |= statistics.tool_metrics(selection.seen)
        for name, seconds in self._rollouts.grader.part_seconds().items():
            metrics[f"timing/reward/{name}"] = seconds - seconds_before[name]
        return metrics
