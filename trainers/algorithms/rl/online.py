"""The base of the algorithms that learn from their own samples. It holds their parts, and evaluates.

A subclass writes `batches` from these steps:

    next_groups -> rewards -> its own advantages -> samples -> make_mini_batches -> store_*_log_probs -> Update

Up to `make_mini_batches` every rank has the whole batch, but only its scores and sizes. From there on it has its own
part, with the tokens.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.algorithms.held_out import describe_sets
from trainers.algorithms.rl import statistics
from trainers.algorithms.rl.actor_loss import ActorLoss
from trainers.algorithms.rl.advantages import overlong_penalty
from trainers.algorithms.rl.collector import BatchCollector
from trainers.algorithms.rl.delivery import PlannedSample, send_to_first
from trainers.algorithms.rl.dump import dump_groups
from trainers.algorithms.rl.evaluation import Evaluation
from trainers.algorithms.rl.functions import describe_function, refuse_unread_options
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.mini_batches import LocalBatch, plan_samples, store_outputs
from trainers.algorithms.rl.prompts import PromptData
from trainers.algorithms.rl.rollouts import Rollouts
from trainers.config.eval_metrics import MetricName
from trainers.data.pack import Pack
from trainers.data.sources.source import source_name
from trainers.engines.base import ACTOR, REFERENCE, Engine, Role
from trainers.models.causal_lm import PolicyOutput
from trainers.reporting.base import Example
from trainers.reporting.preview import Preview
from trainers.rollout.agents.loading import EpisodeCode
from trainers.rollout.base import Sampling

EXAMPLES = 8  # This many of a step's responses are offered to the loggers.
PHASES = ("rollout", "reward", "old_log_p", "reference_model")
SCORE_METRICS = ("reward/", "sampling/score")


class OnlineAlgorithm(Algorithm):
    """`prompts` has the data, `rollouts` samples and grades, and `collector` makes each step's batch from those."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        refuse_unread_options(config.algo)
        self.actor_loss = ActorLoss(config)
        with contextlib.ExitStack() as stack:
            code = None
            if config.rollout.has_turns:
                code = stack.enter_context(contextlib.closing(EpisodeCode(config)))
            self.prompts = PromptData(context, code)
            self.rows = len(self.prompts.train)
            self.longest = self.prompts.max_length + config.rollout.max_new_tokens
            self.rollouts = stack.enter_context(contextlib.closing(Rollouts(context, self.prompts, code, self.longest)))
            self._resources = stack.pop_all()
        self._code = code
        self.evaluation = Evaluation(context, self.prompts.sets, self.rollouts)
        self._has_step_scores = True
        top_k = config.rollout.top_k
        self.sampling = Sampling(
            samples=config.rollout.samples,
            max_new_tokens=config.rollout.max_new_tokens,
            stop_ids=context.model.stop_ids,
            temperature=config.rollout.temperature,
            top_p=config.rollout.top_p,
            top_k=top_k if top_k and top_k > 0 else None,  # Other trainers write 0 or -1 for no limit.
        )
        self.collector = BatchCollector(config, context.peers, self.prompts, self.rollouts, self.sampling)

    def roles(self) -> dict[str, Role]:
        roles = {ACTOR: self.role(trainable=True)}
        if self.context.config.algo.kl_coef:
            is_base = self.context.model.is_reference_the_base
            roles[REFERENCE] = dataclasses.replace(self.role(trainable=False), is_saved=False, is_actors_base=is_base)
        return roles

    def role(self, trainable: bool) -> Role:
        """Return the configured model, which scores tokens at the temperature that they were drawn at."""
        build = functools.partial(self.context.model.policy, self.sampling.temperature, self.longest, trainable)
        return Role(build, trainable)

    def next_groups(self, engine: Engine, step: int) -> list[Group]:
        """Sample and grade the step's batch. Under dynamic sampling it can be short or empty."""
        selection, self.step_metrics = self.collector.collect(engine, step, self.rows_in_run())
        self._has_step_scores = self._have_scores(selection.seen)
        examples_by_group = send_to_first(self.context.peers, selection.seen[:EXAMPLES], self._examples)
        self.examples = list(itertools.chain.from_iterable(examples_by_group))
        if self.examples and not self.prompts.held_out:
            self.example = self.examples[0]
        return selection.kept

    def rewards(self, group: Group) -> np.ndarray:
        """Return each response's score with the length penalty, or NaN where it has no score."""
        config = self.context.config
        lengths = np.array([episode.length for episode in group.episodes])
        return group.scores + overlong_penalty(lengths, config.rollout.max_new_tokens, config.algo.overlong_buffer)

    def samples(self, step: int, groups: Sequence[Group], **values: Sequence[np.ndarray]) -> list[list[PlannedSample]]:
        """Return each group's samples. `values`, with `reward` among them, have an array for each group."""
        config = self.context.config
        values_by_group = [{name: arrays[index] for name, arrays in values.items()} for index in range(len(groups))]
        self.step_metrics |= self._reward_metrics(groups, values["reward"])
        self._dump(step, groups, values_by_group)
        return [
            plan_samples(group, group_values, config.algo)
            for group, group_values in zip(groups, values_by_group, strict=True)
        ]

    def store_old_log_probs(self, engine: Engine, batches: Sequence[LocalBatch]) -> None:
        store_outputs(self.context, engine, batches, role=ACTOR, name="old_log_prob", phase="old_log_p")

    def store_reference_log_probs(self, engine: Engine, batches: Sequence[LocalBatch]) -> None:
        if self.context.config.algo.kl_coef:
            store_outputs(
                self.context, engine, batches, role=REFERENCE, name="reference_log_prob", phase="reference_model"
            )

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor's loss on a pack, and its metrics. A subclass adds its own terms here."""
        return self.actor_loss(scores, pack)

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if not self.prompts.held_out:
            return {}
        sets = self.evaluation.sample(engine, self._eval_sampling())
        groups = [group for sampled in sets for group in sampled.rows]
        if self.context.config.command == "evaluate":
            self._dump(self.context.steps[0], groups, [{"reward": group.scores} for group in groups])
        metrics = self.evaluation.score(sets, self.collector.score_range)
        self.show_first_response(groups)
        return metrics | self.overlong_metrics()

    def overlong_metrics(self) -> dict[str, float]:
        """Return how many prompts of each held-out set are left out, under data.drop_overlong."""
        if not self.context.config.data.drop_overlong:
            return {}
        counts = {
            name: self.prompts.overlong[data.key_of("eval")] for name, data in self.context.held_out_data().items()
        }
        counts.setdefault(None, sum(counts.values()))
        return {str(MetricName(name, None, "overlong_rows")): count for name, count in counts.items()}

    def show_first_response(self, groups: Sequence[Group]) -> None:
        """Make it the `example` of the first rank, which alone shows one."""
        for example in send_to_first(self.context.peers, groups[:1], self.rollouts.example):
            self.example = example

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        defaults = {f"timing/{phase}": 0.0 for phase in PHASES}
        if math.isfinite(measured["loss"]):
            # An update in which no sample had a gradient computes none of these. A step with no update has none.
            defaults |= {"actor/pg_loss": 0.0, "actor/ppo_kl": 0.0, "actor/kl_loss": 0.0}
            if self.actor_loss.policy_loss.is_builtin:
                defaults["actor/pg_clipfrac"] = 0.0
        metrics = super().metrics(defaults | measured)
        if not self._has_step_scores:
            metrics = {name: value for name, value in metrics.items() if not name.startswith(SCORE_METRICS)}
        if self.prompts.overlong:
            metrics["data/overlong_rows"] = self.prompts.overlong["data.train"]
        rollout_rate = self.rate(metrics, "rollout")
        return metrics | {"rollout_tps": rollout_rate, "vllm_tps": rollout_rate}

    def plan(self) -> dict[str, str]:
        config = self.context.config
        train = config.train
        mini_batches = math.ceil(train.batch_size / (train.mini_batch_size or train.batch_size))
        updates = mini_batches * config.algo.epochs_per_rollout
        evaluated = describe_sets(self.context, {held_out.name: len(held_out.rows) for held_out in self.prompts.sets})
        batch = f"{_several(train.batch_size, 'prompt')} x {self.sampling.samples} responses"
        responses = f"responses up to {self.sampling.max_new_tokens}"
        allowance = " (see data.max_length)" if self._code and self._code.makes_prompts else ""
        lines = {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {self.rows:,} prompts, {evaluated}",
            "reward": self.rollouts.grader.describe(),
            "batch": f"{batch}, {_several(updates, 'update')} a step",
            "lengths": f"prompts up to {self.prompts.max_length} tokens{allowance}, {responses}",
        }
        if not self.rollouts.grader.has_scores:
            del lines["reward"]
        if self.evaluation.grader is not self.rollouts.grader:
            lines["held-out reward"] = self.evaluation.grader.describe()
        if self.prompts.overlong:
            lines["left out"] = "overlong prompts: " + ", ".join(
                f"{count:,} of {key}" for key, count in self.prompts.overlong.items()
            )
        if self._code:
            lines["episodes"] = self._code.describe()
        if config.rollout.step_tokens:
            lines["lengths"] += f", growing by up to {config.rollout.step_tokens} a step"
        if self.actor_loss.correction != "none":
            lines["correction"] = f"by {self.actor_loss.correction}, capped at {self.actor_loss.importance_cap:g}"
        if config.algo.policy_loss != "clip":
            lines["policy loss"] = describe_function(config.algo.policy_loss, self.actor_loss.policy_loss.function)
        return lines

    def preview(self, count: int) -> Preview:
        prompts = list(itertools.islice(self.prompts.train, count))
        rows = []
        remarks = []
        for prompt in prompts:
            ids, remark = self.rollouts.player.preview(prompt)
            rows.append((prompt.row.origin, ids, np.zeros(len(ids), bool)))
            remarks.append(remark or self.rollouts.grader.preview(prompt))
        lengths = {"prompt tokens": self.prompts.train.column("length")}
        return Preview(rows, lengths, remarks, [prompt.images for prompt in prompts])

    def rows_taken(self) -> int:
        return self.collector.progress.cursor

    def why_no_gradient(self) -> str:
        if self.collector.rows_finished == 0:
            return "No group has finished within rollout.step_tokens a step. Raise that, or train.steps."
        cause = "All responses to each prompt had the same reward"
        if self.context.config.algo.mask_truncated:
            cause += ", or were cut off and left out by algo.mask_truncated"
        return f"{cause}. Check the reward, change the data, or raise rollout.samples or rollout.max_new_tokens."

    def state(self) -> dict[str, Any]:
        return self.collector.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self.collector.load_state(state)

    def own_arrays(self) -> dict[str, np.ndarray]:
        return self.collector.own_arrays()

    def load_arrays(self, parts: Sequence[Mapping[str, np.ndarray]]) -> None:
        self.collector.load_arrays(parts)

    def close(self) -> None:
        self._resources.close()

    def _have_scores(self, groups: Sequence[Group]) -> bool:
        """Return whether figures of the groups' scores would mean anything."""
        return self.rollouts.grader.expects_scores or any(grade.has_score for group in groups for grade in group.grades)

    def _examples(self, group: Group) -> list[Example]:
        """Return the group's first episode, and the first that calls a tool if that one does not."""
        calling = [index for index, episode in enumerate(group.episodes) if episode.calls]
        return [self.rollouts.example(group, index) for index in dict.fromkeys([0, *calling[:1]])]

    def _eval_sampling(self) -> Sampling:
        settings = self.context.config.eval
        temperature = settings.temperature
        if temperature is None:
            temperature = 0.0 if settings.samples == 1 else self.sampling.temperature
        return dataclasses.replace(self.sampling, samples=settings.samples, temperature=temperature)

    def _dump(self, step: int, groups: Sequence[Group], values_by_group: Sequence[dict[str, np.ndarray]]) -> None:
        if not self.context.config.rollout.dump:
            return
        peers = self.context.peers
        graded = send_to_first(peers, groups, lambda group: (group.held, group.grades))
        if peers.is_main_process:
            whole_groups = [
                dataclasses.replace(group, held=held, grades=grades)
                for group, (held, grades) in zip(groups, graded, strict=True)
            ]
            dump_groups(self.context.folder, step, whole_groups, values_by_group, self.rollouts.transcript)

    def _reward_metrics(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> dict[str, float]:
        """Return the metrics of the rewards that are trained on. A response without a score counts as the worst."""
        if not groups:
            return {}
        floor = self.collector.score_range.floor
        counted = []
        for group, group_rewards in zip(groups, rewards, strict=True):
            is_missing = np.isnan(group_rewards)
            if is_missing.any():
                stand_ins = np.nan_to_num(self.rewards(group.with_default_score(floor)), nan=floor)
                group_rewards = np.where(is_missing, stand_ins, group_rewards)
            counted.append(group_rewards)
        all_rewards = np.concatenate(counted)
        return statistics.mean_min_max("reward", all_rewards) | {"reward/std": float(all_rewards.std())}


def _several(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
