"""algo=kto: a language model learns from single responses that are labelled good or bad. A pair gives one of each."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import Figures
from trainers.algorithms.inference import infer_own
from trainers.algorithms.losses import preference
from trainers.algorithms.preferences import Objective, OwnRows, Preferences, UnitFigures
from trainers.config.eval_metrics import STDERR
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.data.tokenized.preferences import PreferenceExample
from trainers.engines.base import ACTOR, Engine
from trainers.models.causal_lm import PolicyOutput

log = logging.getLogger(__name__)

MAX_IMBALANCE = 2.0  # Beyond this ratio between the total weights of the two labels, the run warns.


class KTO(Preferences):
    """A response's reward is beta times its log-ratio to the reference, and is compared with a point of reference."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._algo = context.config.algo
        self._warn_of_imbalance()

    def longest_sample(self) -> int:
        mismatched = self.data.most("longest_prompt") + self.data.most("longest_response")
        return min(mismatched, self.data.max_length or mismatched)

    def objective(self, engine: Engine, rows: OwnRows) -> Objective:
        samples = [sample for example in rows.examples for sample in _samples(example)]
        labels = [side.is_good for example in rows.examples for side in example.sides]
        totals = self.context.peers.all_reduce_dict({"good": sum(labels), "all": len(labels)})
        counts = Counter({True: round(totals["good"]), False: round(totals["all"] - totals["good"])})
        for sample, is_good in zip(samples, labels, strict=True):
            sample.fill("sign", 1 if is_good else -1)
            sample.fill("weight", self._algo.desirable_weight if is_good else self._algo.undesirable_weight)
        self.store_reference_log_probs(engine, samples)
        kl = self._estimate_kl(engine, rows, counts.total())
        return Objective(samples, functools.partial(self.loss, counts, kl), functools.partial(self.figures, kl))

    def figures(self, kl: float, output: PolicyOutput, pack: Pack) -> UnitFigures:
        """Return the figures of each sample of the pack, at this point of reference."""
        # All of these have shape [samples].
        rewards = self._algo.beta * pack.sample_sums(output.log_probs - pack.values("reference_log_prob"))
        signs = pack.sample_values("sign")
        margins = signs * (rewards - self._algo.beta * kl)
        ones = signs.abs()
        return {
            "loss": (pack.sample_values("weight") * preference.kto(margins), ones),
            "accuracy": (preference.accuracy(margins), ones),
            "reference_point": (ones * kl, ones),
            "chosen_reward": (rewards, ones * (signs > 0)),
            "rejected_reward": (rewards, ones * (signs < 0)),
        }

    def loss(
        self, counts: Counter[bool], kl: float, output: PolicyOutput, pack: Pack
    ) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the pack's part of the loss of a batch with these counts of labels, and of its metrics."""
        sums = {name: (values * weights).sum() for name, (values, weights) in self.figures(kl, output, pack).items()}
        total = counts.total()
        metrics = {f"preference/{name}": sums[name] / total for name in ("accuracy", "reference_point")}
        good_mean = sums["chosen_reward"] / max(counts[True], 1)
        bad_mean = sums["rejected_reward"] / max(counts[False], 1)
        if counts[True]:
            metrics["preference/chosen_reward"] = good_mean
        if counts[False]:
            metrics["preference/rejected_reward"] = bad_mean
        if counts[True] and counts[False]:
            metrics["preference/margin"] = good_mean - bad_mean
        return sums["loss"] / total, metrics

    def finish_figures(self, figures: Figures) -> Figures:
        figures.pop(f"reference_point{STDERR}", None)  # It is one number for a whole set.
        if "chosen_reward" in figures and "rejected_reward" in figures:
            figures["margin"] = figures["chosen_reward"] - figures["rejected_reward"]
        return figures

    def describe_loss(self) -> str:
        algo = self._algo
        good, bad = self.data.label_counts()
        weights = f"{good:,} good x {algo.desirable_weight:g}, {bad:,} bad x {algo.undesirable_weight:g}"
        return f"beta {algo.beta:g}; {weights}"

    def _estimate_kl(self, engine: Engine, rows: OwnRows, responses: int) -> float:
        """Return the mean log-ratio of each prompt with a response of the row before it, or 0 if that is higher.

        Both the pairing and the mean are those of the whole batch, so no layout changes them.
        """
        if rows.total == 1:  # The end of an epoch can leave one.
            return 0.0
        mismatched = []
        for before, row in itertools.pairwise(map(_samples, [rows.previous, *rows.examples])):
            for side, sample in enumerate(row):
                other = before[side % len(before)]
                kept = slice(self.longest - len(sample.prompt_ids))
                response = other.response_ids[kept], other.loss_mask[kept]
                mismatched.append(Sample(sample.prompt_ids, *response, images=sample.images))

        self.store_reference_log_probs(engine, mismatched)
        local_sum = 0.0
        with self.context.timer("kl"):
            for pack, output in infer_own(self.context, engine, ACTOR, mismatched):
                local_sum += (output.log_probs - pack.values("reference_log_prob")).sum().item()
        return max(self.context.peers.sum(local_sum) / responses, 0.0)

    def _warn_of_imbalance(self) -> None:
        good, bad = self.data.label_counts()
        weights = sorted([good * self._algo.desirable_weight, bad * self._algo.undesirable_weight])
        if weights[1] <= MAX_IMBALANCE * weights[0]:
            return
        advice = "KTO needs some of each."
        if good and bad:
            key = "undesirable_weight" if good > bad else "desirable_weight"
            advice = f"With algo.{key}={max(good, bad) / min(good, bad):.3g}, and the other at 1, they weigh the same."
        log.warning(f"data.train has {good:,} good responses and {bad:,} bad ones. {advice}")


def _samples(example: PreferenceExample) -> list[Sample]:
    return [side.sample() for side in example.sides]
