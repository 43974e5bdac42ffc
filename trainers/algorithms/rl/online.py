"""What all algorithms that learn from their own samples share: prompts, rollouts and evaluation."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.algorithms.rl import statistics
from trainers.algorithms.rl.advantages import is_informative
from trainers.algorithms.rl.failures import History, check_failures
from trainers.algorithms.rl.rollouts import Group, Rollouts
from trainers.algorithms.rl.selection import Selection, select_informative
from trainers.algorithms.rl.statistics import ScoreRange
from trainers.config.errors import CannotLearn, Diverged
from trainers.config.reward_mix import judges_final_answer, parts_of
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.sources.source import source_name
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import Prompt, PromptEncoder, check_prompts
from trainers.engines.base import Engine, Role
from trainers.models.causal_lm import CausalLM
from trainers.reporting.preview import Preview
from trainers.reporting.records import write_rollouts
from trainers.rewards.scorers import describe
from trainers.rollout.base import Sampling

log = logging.getLogger(__name__)

TRAIN_STREAM, EVAL_STREAM = 0, 1
EXAMPLES = 8
LONG_PROMPTS = 256  # that a reward model measures in its own tokens, which may order them otherwise
TOY_RUN = ("arithmetic", "HuggingFaceTB/SmolLM2-135M-Instruct")  # the data and the model; it learns to be brief
PHASES = ("rollout", "reward", "old_log_p", "reference_model")


@dataclasses.dataclass
class Progress:
    cursor: int = 0  # the next position in the stream of prompts
    empty_steps: int = 0  # in a row
    kept_fraction: float = 1.0  # in the last step
    cut_steps: int = 0  # in a row, that were wasted because every response was cut off
    failures: History = dataclasses.field(default_factory=list)


class OnlineAlgorithm(Algorithm):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, rollout = context.config, context.config.rollout
        self._chat = ChatFormatter(config.data, context.model.tokenizer, context.day)
        train = self._prompts("train")
        self._held_out = list(self._prompts("eval")) if config.data.eval else []
        self.rows, self._stream = len(train), train.stream(config.seed, config.data.shuffle)
        self._longest_prompt = max([int(train.column("length").max()), *(len(one.ids) for one in self._held_out)])
        self.longest = self._longest_prompt + rollout.max_new_tokens
        has_messages = bool(train.column("has_messages").any())
        self._chat.set_tokenizer_template(has_messages)
        if has_messages or self._chat.template:
            # A base model's files may not call the token that closes a turn an EOS.
            closing_token = TurnFinder(self._chat, context.model.stop_ids).closing_token
            if closing_token:
                context.model.end_with(closing_token)
        self._sampling = Sampling(
            *(rollout.samples, rollout.max_new_tokens, context.model.stop_ids),
            *(rollout.temperature, rollout.top_p, max(rollout.top_k or 0, 0) or None),
        )
        self._progress = Progress()
        self.score_range = ScoreRange()  # of the training steps so far
        self._expects_cuts = (config.data.source, config.model.path) == TOY_RUN
        self._may_warn_of_cuts = not self._expects_cuts
        self._train, forms = train, sorted(np.unique(train.column("signature"), return_index=True)[1])
        longest = np.argsort(train.column("length"))[-LONG_PROMPTS:]
        checked = [train[index] for index in dict.fromkeys([*forms, *longest])]
        self.rollouts = Rollouts(context, [*checked, *self._held_out], self._chat, self.longest)

    def role(self, trainable: bool) -> Role:
        """The configured model, scoring tokens at the temperature that they were drawn at."""

        def build() -> CausalLM:
            model = self.context.model.policy(self._sampling.temperature, self.longest, trainable)
            self.rollouts.check_policy(model)
            return model

        return Role(build, trainable)

    def plan(self) -> dict[str, str]:
        config = self.context.config
        train = config.train
        updates = math.ceil(train.batch_size / (train.mini_batch_size or train.batch_size))
        updates *= config.algo.epochs_per_rollout
        evaluated = self.context.describe_eval(len(self._held_out))
        batch = f"{_several(train.batch_size, 'prompt')} x {config.rollout.samples} responses"
        return {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {self.rows:,} prompts, {evaluated}",
            "reward": describe(config.reward),
            "batch": f"{batch}, {_several(updates, 'update')} a step",
            "lengths": f"prompts up to {self._longest_prompt} tokens, responses up to {config.rollout.max_new_tokens}",
        }

    def next_groups(self, engine: Engine, step: int) -> list[Group]:
        """Sample the step's batch and move past it. Under dynamic sampling it can be short or empty."""
        config, cursor = self.context.config, self._progress.cursor
        size = len(self.within_run(range(cursor, cursor + config.train.batch_size)))
        seconds_before = self.rollouts.part_seconds()
        selection = self._select(engine, size)
        kept, seen = selection.kept, selection.seen
        _require_finite(seen)
        failures = check_failures(seen, config.reward.max_failed, self._progress.failures)
        self.score_range = self.score_range.including(seen)
        scores = np.concatenate([group.scores for group in seen])
        empty_steps = 0 if kept else self._progress.empty_steps + 1
        cut_steps = self._progress.cut_steps + 1 if self._is_lost_to_cuts(seen, scores) else 0
        self._stop_for_cuts(cut_steps, empty_steps)
        if empty_steps >= config.algo.max_empty_steps:
            mean_score = np.mean([self.score_range.counted(group) for group in seen])
            raise CannotLearn(
                f"For {empty_steps} steps in a row, all responses to a prompt had the same score (mean "
                f"{mean_score:.3g}): the task is too hard or too easy for this model. Check the reward, "
                "change the data, or raise rollout.samples or rollout.max_new_tokens."
            )
        if len(kept) < size:
            outcome = "trains on a short batch" if kept else "is skipped"
            log.warning(f"Step {step} {outcome}: {len(kept)} of {len(seen)} groups had scores that differ.")
        self._progress = Progress(cursor + len(seen), empty_steps, len(kept) / len(seen), cut_steps, failures)
        self._warn_of_cuts(seen)
        self.examples = [self.rollouts.example(group) for group in seen[:EXAMPLES]]
        if not self._held_out:
            self.example = self.examples[0]
        self.step_metrics = statistics.lengths(kept) | {
            "global_batch_size": len(kept),
            "epoch": self._progress.cursor / len(self._train),
            "n_samples_per_prompt": config.rollout.samples,
            "sampling/rounds": math.ceil(len(seen) / size),
            "sampling/kept_fraction": len(kept) / len(seen),
            **statistics.sampled(seen, self.score_range, list(seconds_before)),
            **(statistics.tools(seen) if config.rollout.environment else {}),
        }
        for name, seconds in self.rollouts.part_seconds().items():
            self.step_metrics[f"timing/reward/{name}"] = seconds - seconds_before[name]
        return kept

    def rows_taken(self) -> int:
        return self._progress.cursor

    def why_no_gradient(self) -> str:
        cause = "All responses to each prompt had the same reward"
        if self.context.config.algo.mask_truncated:
            cause += ", or were cut off and left out by algo.mask_truncated"
        return f"{cause}. Check the reward, change the data, or raise rollout.samples or rollout.max_new_tokens."

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics({f"timing/{phase}": 0.0 for phase in PHASES} | measured)
        return metrics | dict.fromkeys(("rollout_tps", "vllm_tps"), self.rate(metrics, "rollout"))

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if not self._held_out:
            return {}
        config, settings = self.context.config, self.context.config.eval
        temperature = settings.temperature
        if temperature is None:
            temperature = 0.0 if settings.samples == 1 else self._sampling.temperature
        sampling = dataclasses.replace(self._sampling, samples=settings.samples, temperature=temperature)
        with self.rollouts.open(engine, sampling, EVAL_STREAM) as collect:
            groups = collect(dict(enumerate(self._held_out)))
        _require_finite(groups)
        if config.command == "evaluate" and config.rollout.dump and self.context.peers.is_main_process:
            records = (self.rollouts.records(group, {"reward": group.scores}) for group in groups)
            write_rollouts(self.context.folder, 0, itertools.chain.from_iterable(records))
        check_failures(groups, config.reward.max_failed, earlier=[])
        self.example = self.rollouts.example(groups[0])
        return statistics.held_out(groups, self.score_range.including(groups), self.rollouts.scores_are_verdicts)

    def preview(self, count: int) -> Preview:
        prompts = list(itertools.islice(self._train, count))
        rows = [(one.row.origin, one.ids, np.zeros(len(one.ids), bool)) for one in prompts]
        return Preview(rows, {"prompt tokens": self._train.column("length")}, [*map(self.rollouts.try_reward, prompts)])

    def state(self) -> dict[str, Any]:
        ranges = {describe(self.context.config.reward): dataclasses.asdict(self.score_range)}
        return dataclasses.asdict(self._progress) | {"score_ranges": ranges}

    def load_state(self, state: dict[str, Any]) -> None:
        progress = dict(state)
        ranges = progress.pop("score_ranges", {})  # By reward, since a resume may choose another.
        self.score_range = ScoreRange(**ranges.get(describe(self.context.config.reward), {}))
        self._progress = Progress(**progress)

    def close(self) -> None:
        self.rollouts.close()

    def _prompts(self, split: str) -> Mixture[Prompt]:
        config, model = self.context.config, self.context.model
        rewards = [config.reward, *parts_of(config.reward).values()]
        has_reader = bool(config.rollout.environment) or any(reward.function for reward in rewards)
        prompts = self.context.table(split, PromptEncoder(config.data.prompt_key, self._chat, has_reader))
        check_prompts(prompts, config.rollout.max_new_tokens, model.context_length, config.data.max_length)
        return prompts

    def _select(self, engine: Engine, size: int) -> Selection:
        algo, cursor = self.context.config.algo, self._progress.cursor
        with self.rollouts.open(engine, self._sampling, TRAIN_STREAM) as collect:

            def groups_at(positions: range) -> list[Group]:
                return collect({position: self._stream[position] for position in positions})

            if not algo.dynamic_sampling:
                groups = groups_at(range(cursor, cursor + size))
                return Selection(groups, groups)
            candidates = self.within_run(range(cursor, cursor + algo.max_sampling_rounds * size))
            return select_informative(groups_at, candidates, size, self._progress.kept_fraction)

    def _is_lost_to_cuts(self, groups: Sequence[Group], scores: np.ndarray) -> bool:
        """Return whether every response was cut off, in a run that cannot learn from their beginnings."""
        if self._expects_cuts or not self._sampling.stop_ids:  # With no stop token, no limit would be long enough.
            return False
        if not all(response.truncated for group in groups for response in group.responses):
            return False
        config = self.context.config
        if config.algo.mask_truncated:
            return True
        if judges_final_answer(config.reward):
            return True  # A response that never came to its answer is right only by chance.
        return not is_informative(scores)

    def _stop_for_cuts(self, cut_steps: int, empty_steps: int) -> None:
        """Dynamic sampling may be about to stop the run first. If the cuts are the cause, the message says so."""
        algo = self.context.config.algo
        if not algo.max_cut_steps:
            return
        explains_empty_steps = cut_steps >= empty_steps >= algo.max_empty_steps
        if cut_steps >= algo.max_cut_steps or explains_empty_steps:
            raise CannotLearn(
                f"For {cut_steps} steps in a row, every response was cut off at "
                f"rollout.max_new_tokens={self._sampling.max_new_tokens}. Raise it: a model that thinks before it "
                "answers needs thousands of tokens. If the cuts are meant, set algo.max_cut_steps=0."
            )

    def _warn_of_cuts(self, groups: Sequence[Group]) -> None:
        cut = np.mean([response.truncated for group in groups for response in group.responses])
        if cut > 0.5 and self._may_warn_of_cuts:
            self._may_warn_of_cuts = False
            log.warning(
                f"{cut:.0%} of responses are cut off at rollout.max_new_tokens={self._sampling.max_new_tokens}. "
                "Raise it, unless the model is meant to learn to be brief."
            )


def _several(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _require_finite(groups: Sequence[Group]) -> None:
    """A sampler draws some token even from logits that are NaN, and the reward would score it."""
    if any(np.isnan(response.log_probs).any() for group in groups for response in group.responses):
        raise Diverged("The model's probabilities are not finite.")
