"""Collects each step's batch of groups, and keeps the run's place in the stream of prompts."""

import dataclasses
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainers.algorithms.rl import statistics, unfinished
from trainers.algorithms.rl.failures import History, check_calls, check_failures
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.prompts import PromptData
from trainers.algorithms.rl.rollouts import TRAIN_STREAM, Rollouts, require_finite
from trainers.algorithms.rl.selection import Selection, select_all, select_informative
from trainers.algorithms.rl.statistics import ScoreRange
from trainers.algorithms.rl.truncation import TruncationCheck
from trainers.algorithms.rl.unfinished import Begun
from trainers.config.errors import CannotLearn
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.rollout.base import Sampling
from trainers.rollout.episode import Episode

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """Checkpoints store these fields by name."""

    cursor: int = 0  # The next position in the stream of prompts.
    empty_steps: int = 0  # Steps in a row that kept no group.
    kept_fraction: float = 1.0  # The share of groups that the last step kept, or under partial rollouts the last few.
    cut_steps: int = 0  # Steps in a row that were wasted because every response was cut off.
    failed_calls: int = 0  # The calls of tools in the latest steps, if every one of them has failed.
    failures: History = dataclasses.field(default_factory=list)


class BatchCollector:
    """Every rank sees every group's scores, so all keep, skip and stop alike."""

    def __init__(
        self, config: Config, peers: Peers, prompts: PromptData, rollouts: Rollouts, sampling: Sampling
    ) -> None:
        self._config = config
        self._peers = peers
        self._prompts = prompts
        self._rollouts = rollouts
        self._sampling = sampling
        self._truncation = TruncationCheck(config, has_stop_token=bool(sampling.stop_ids))
        self.progress = Progress()
        self.score_range = ScoreRange()  # It covers the training steps so far.
        self._unfinished: unfinished.Unfinished = {}

    @property
    def rows_finished(self) -> int:
        return self.progress.cursor - len(self._unfinished)

    def collect(self, engine: Engine, step: int, end: int | None) -> tuple[Selection, dict[str, float]]:
        """Sample the step's batch, move past it, and return it with its metrics.

        The last epoch ends at the position `end`. Under dynamic sampling the batch can be short or empty. Under partial
        rollouts a step begins a batch of groups, and returns all that have finished in it.
        """
        algo = self._config.algo
        cursor = self.progress.cursor
        stream = range(cursor, sys.maxsize if end is None else end)
        batch_size = len(stream[: self._config.train.batch_size])
        seconds_before = self._seconds()

        with self._rollouts.open(engine, self._sampling, TRAIN_STREAM) as collect:

            def groups_at(wanted: range) -> list[Group]:
                # Groups that have begun go with the first round, and first of all, since they have the most to prefill.
                begun = self._unfinished if wanted.start == cursor else {}
                prompts = {position: self._prompts.at(position) for position in [*begun, *wanted]}
                return collect(prompts, begun, self._config.rollout.step_tokens)

            if algo.dynamic_sampling:
                candidates = stream[: algo.max_sampling_rounds * batch_size]
                selection = select_informative(groups_at, candidates, batch_size, self.progress.kept_fraction)
            else:
                selection = select_all(groups_at(stream[:batch_size]))

            new_count = len(selection.seen) + len(selection.unfinished) - len(self._unfinished)
            if selection.unfinished and new_count == len(stream):  # No step is left in which they could go on.
                rest = {group.position: group for group in selection.unfinished}
                prompts = {position: group.prompt for position, group in rest.items()}
                begun = {position: Begun(group.holder, group.held or []) for position, group in rest.items()}
                groups = collect(prompts, begun)
                selection = selection.with_finished(groups, only_informative=algo.dynamic_sampling)

        self._advance(selection, new_count)
        if selection.is_short and selection.seen:
            outcome = "trains on a short batch" if selection.kept else "is skipped"
            counts = f"{len(selection.kept)} of {len(selection.seen)}"
            log.warning(f"Step {step} {outcome}: {counts} groups had scores that differ.")
        return selection, self._metrics(selection, math.ceil(new_count / batch_size), seconds_before)

    def state(self) -> dict[str, Any]:
        # The range is stored under the reward's name, since a resume may choose another reward.
        score_ranges = {self._rollouts.grader.describe(): dataclasses.asdict(self.score_range)}
        return dataclasses.asdict(self.progress) | {"score_ranges": score_ranges}

    def load_state(self, state: dict[str, Any]) -> None:
        progress = dict(state)
        score_ranges = progress.pop("score_ranges", {})
        self.score_range = ScoreRange(**score_ranges.get(self._rollouts.grader.describe(), {}))
        self.progress = Progress(**progress)

    def own_arrays(self) -> dict[str, np.ndarray]:
        """Return the unfinished groups that this rank holds."""
        held = {position: episodes for position, (_, episodes) in self._unfinished.items() if episodes}
        return unfinished.to_arrays(held)

    def load_arrays(self, parts: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Hold these unfinished groups, and learn which ranks hold the others."""
        held = {position: episodes for part in parts for position, episodes in unfinished.from_arrays(part).items()}
        for position, episodes in held.items():
            prompt_ids = self._prompts.at(position).ids
            if not self._can_go_on(episodes, prompt_ids):
                held[position] = [Episode.new(prompt_ids) for _ in range(self._sampling.samples)]
        positions_by_rank = self._peers.all_gather_object(list(held))
        holders = {position: rank for rank, positions in enumerate(positions_by_rank) for position in positions}
        self._unfinished = {position: Begun(holders[position], held.get(position, [])) for position in sorted(holders)}

    def _can_go_on(self, episodes: list[Episode], prompt_ids: np.ndarray) -> bool:
        """Return whether a checkpoint's group fits the keys of this start. Otherwise it is drawn anew."""
        if not self._config.rollout.step_tokens:  # The loss would no longer correct for its tokens.
            return False
        if len(episodes) != self._sampling.samples or not np.array_equal(episodes[0].last.prompt_ids, prompt_ids):
            return False
        return all(episode.length <= self._sampling.max_new_tokens for episode in episodes)

    def _advance(self, selection: Selection, new_count: int) -> None:
        """Move past the groups that were begun, unless those that have finished show that the run cannot go on."""
        require_finite(selection.seen + selection.unfinished)
        progress = self._judge(selection) if selection.seen else self.progress
        self._unfinished = {
            group.position: Begun(group.holder, list(map(unfinished.aged, group.held or [])))
            for group in selection.unfinished
        }
        self.progress = dataclasses.replace(progress, cursor=progress.cursor + new_count)

    def _judge(self, selection: Selection) -> Progress:
        seen = selection.seen
        expects_scores = self._rollouts.grader.expects_scores
        failures = check_failures(seen, self._config.reward.max_failed, self.progress.failures, expects_scores)
        failed_calls = check_calls(seen, self.progress.failed_calls, self._config.rollout.max_reply_tokens)
        self.score_range = self.score_range.including(seen)

        empty_steps = 0 if selection.kept else self.progress.empty_steps + 1
        cut_steps = self.progress.cut_steps + 1 if self._truncation.wastes_step(seen) else 0
        if not (selection.kept or selection.is_short):  # Too few have finished to tell, and enough are on their way.
            empty_steps = self.progress.empty_steps
        self._truncation.stop_if_hopeless(cut_steps, empty_steps)
        if empty_steps >= self._config.algo.max_empty_steps:
            mean_score = np.mean(np.concatenate([self.score_range.counted(group) for group in seen]))
            raise CannotLearn(
                f"For {empty_steps} steps in a row, all responses to a prompt had the same score (mean "
                f"{mean_score:.3g}): the task is too hard or too easy for this model. Check the reward, "
                "change the data, or raise rollout.samples or rollout.max_new_tokens."
            )
        self._truncation.warn_once(seen)
        return Progress(
            cursor=self.progress.cursor,
            empty_steps=empty_steps,
            kept_fraction=self._expected_fraction(selection),
            cut_steps=cut_steps,
            failed_calls=failed_calls,
            failures=failures,
        )

    def _expected_fraction(self, selection: Selection) -> float:
        """Return the share of groups that were kept. Under partial rollouts it is a running mean.

        It then decides how many groups a step begins, and one step that has kept none would flood the next.
        """
        weight = self._config.train.batch_size if selection.unfinished else 0
        return (len(selection.kept) + weight * self.progress.kept_fraction) / (len(selection.seen) + weight)

    def _seconds(self) -> dict[str, float]:
        """Return for how long each part of a mix, and the tools, have been at work on this rank so far."""
        seconds = {f"timing/reward/{name}": value for name, value in self._rollouts.grader.part_seconds().items()}
        if self._config.rollout.has_turns:
            seconds["timing/tools"] = self._rollouts.player.waiting.seconds
        return seconds

    def _metrics(self, selection: Selection, rounds: int, seconds_before: dict[str, float]) -> dict[str, float]:
        rollout = self._config.rollout
        metrics = statistics.length_metrics(selection.kept) | {
            "global_batch_size": len(selection.kept),
            "epoch": self.progress.cursor / len(self._prompts.train),
            "n_samples_per_prompt": self._sampling.samples,
            "sampling/rounds": rounds,
        }
        if selection.seen:
            mix_parts = list(self._rollouts.grader.part_seconds())
            metrics["sampling/kept_fraction"] = len(selection.kept) / len(selection.seen)
            metrics |= statistics.score_metrics(selection.seen, self.score_range, mix_parts)
        if selection.seen and rollout.has_turns:
            metrics |= statistics.tool_metrics(selection.seen)
        if rollout.step_tokens:
            metrics["rollout/unfinished"] = len(selection.unfinished)
        if selection.kept and rollout.step_tokens:
            metrics["rollout/staleness"] = statistics.staleness(selection.kept)
        return metrics | {name: seconds - seconds_before[name] for name, seconds in self._seconds().items()}
