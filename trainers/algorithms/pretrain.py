"""algo=pretrain: every token of a corpus, in windows of `data.max_length`.

Every rank works out where a batch's windows are, and reads the tokens and the documents' bounds of only its own.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import (
    Figures,
    HeldOutSet,
    Mean,
    SetScores,
    describe_sets,
    held_out_metrics,
    sum_over_ranks,
)
from trainers.algorithms.inference import ROWS_PER_RANK, infer_parts
from trainers.algorithms.losses.aggregation import token_weights
from trainers.algorithms.next_token import NextToken, cross_entropy_terms
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.corpus.order import BlendedWindows, Window
from trainers.data.corpus.stretches import Stretches
from trainers.data.corpus.windows import TokenWindows, open_corpus, short_names
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.data.sources.source import joint_digest, source_name
from trainers.engines.base import ACTOR, Engine, Update
from trainers.models.causal_lm import PolicyOutput
from trainers.reporting.preview import Preview

T = TypeVar("T")

DEFAULT_LENGTH = 4096  # This is used if the model's context allows it.
DEFAULT_HELD_OUT_WINDOWS = 1024  # To evaluate on a share of a real corpus would take days.


class Pretrain(NextToken):
    """Each window counts as a row. It is one sample, or under data.mask_documents one for each document in it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        model = context.model
        context.check_max_length(config.data.max_length)
        self.longest = config.data.max_length or min(model.context_length or DEFAULT_LENGTH, DEFAULT_LENGTH)

        self._train, of_data_eval = self._open(config.data)
        context.data_digest = joint_digest(source.digest for source in self._train)
        self._names = short_names(self._train)
        self._eval = {
            name: self._open(data)[1] if name else of_data_eval for name, data in context.held_out_data().items()
        }
        self._held_out = [self._held_out_set(name, sources) for name, sources in self._eval.items() if sources]
        self._token_count = sum(len(source.tokens) for source in self._train)
        self.rows = sum(len(source) for source in self._train)
        self._shape = model.shape
        self._peak_flops = (config.hw.peak_tflops or 0) * 1e12
        self._step_flops = 0.0
        self._begin_at(None)

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        if not self._peak_flops:
            self._peak_flops = self.context.device.peak_flops(engine.precision)
        windows = [self._windows.next() for _ in self.next_positions()]
        own = [self._samples(window, self._train) for window in self._own_part(windows)]
        totals = self.context.peers.all_reduce_dict(self._count(own))
        self._step_flops = totals["flops"]
        self.step_metrics = {
            "tokens": sum(window.tokens for window in windows),
            "tokens_seen": self._tokens_seen(),
            "global_batch_size": len(windows),
            "epoch": self.rows_taken() / (self.rows or 1),
            "data/target_tokens": round(totals["targets"]),
        }
        if len(self._train) > 1:
            for name, order, count in zip(self._names, self._windows.orders, self._windows.counts, strict=True):
                self.step_metrics[f"sources/{name}/epoch"] = order.epochs(count)
        if totals["targets"]:
            self._assign_weights(own, totals)
            yield Update([sample for samples in own for sample in samples], self.loss)

    def loss(self, scores: PolicyOutput, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the pack's part of the batch's loss, and of each source's mean cross-entropy."""
        loss, metrics = super().loss(scores, pack)
        z_weight = self.context.config.algo.z_loss
        if z_weight:
            z_loss = (pack.values("weight") * scores.log_partition.square()).sum()
            metrics |= {"cross_entropy": loss, "z_loss": z_loss}
            loss = loss + z_weight * z_loss
        if len(self._train) > 1:
            weighted_losses = -scores.log_probs.detach() * pack.values("weight_in_source")
            for source, source_loss in _sums_by_source(weighted_losses, pack).items():
                metrics[f"sources/{self._names[source]}/loss"] = source_loss
        return loss, metrics

    def evaluate(self, engine: Engine) -> dict[str, float]:
        return held_out_metrics([self._score(engine, held_out) for held_out in self._held_out], _with_perplexity)

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(measured)
        if self._shape and self._peak_flops:
            metrics["mfu"] = metrics["e2e_tps"] * self._step_flops / metrics["tokens"] / self._peak_flops
        metrics["perplexity"] = _perplexity(metrics.get("cross_entropy", metrics["loss"]))
        return metrics

    def plan(self) -> dict[str, str]:
        config = self.context.config
        tokens = {held_out.name: sum(window.tokens for window in held_out.rows) for held_out in self._held_out}
        evaluated = describe_sets(self.context, tokens)
        masks = ", with no attention across documents" if config.data.mask_documents else ""
        lines = {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {self._token_count:,} tokens, {evaluated}",
            "batch": f"{config.train.batch_size} sequences of {self.longest} tokens{masks}",
        }
        return lines | self._describe_reading()

    def preview(self, count: int) -> Preview:
        rows = []
        windows = self._new_order()
        for number in range(1, count + 1):
            window = windows.next()
            origin = f"sequence {number}"
            if len(self._train) > 1:
                origin += f", from {self._names[window.source]}"
            samples = self._samples(window, self._train)
            for part, sample in enumerate(samples, 1):
                ids = np.concatenate([sample.prompt_ids, sample.response_ids])
                is_target = np.arange(len(ids)) > 0
                rows.append((f"{origin}, part {part}" if len(samples) > 1 else origin, ids, is_target))
        return Preview(rows, {})

    def rows_taken(self) -> int:
        return sum(self._windows.counts)

    def rows_for_budget(self) -> int:
        return self._rows_for_budget

    def sources(self) -> dict[str, Any]:
        tokenizer = self.context.model.tokenizer
        return super().sources() | {
            "rows": None,  # They follow from the next two.
            "max_length": self.longest,
            "tokens": self._token_count,
            "tokenizer_size": len(tokenizer),
            "vocabulary_digest": joint_digest([json.dumps(tokenizer.get_vocab(), sort_keys=True)]),
        }

    def state(self) -> dict[str, Any]:
        reached = {"tokens_seen": self._tokens_seen(), "places": self._windows.places()}
        return {"counts": self._windows.counts, "start": self._start, "reached": reached}

    def load_state(self, state: dict[str, Any]) -> None:
        if state.get("start"):
            self._begin_at(state["start"])
        self._windows.counts = state["counts"]

    def begin_stage(self, state: dict[str, Any]) -> None:
        if "reached" not in state:
            raise ConfigError(
                f"train.stage_from={self.context.config.train.stage_from} is of an earlier release, which did not "
                "record each source's place. Resume that run for one step, and give its new checkpoint."
            )
        self._begin_at(state["reached"])

    def _begin_at(self, start: dict[str, Any] | None) -> None:
        """Stand before the first window. `start` is what the stage before has reached, if there is one."""
        self._start = start
        self._windows = self._new_order()
        budget = self.context.config.train.tokens
        self._rows_for_budget = self._windows.windows_for(int(budget)) if budget else 0

    def _new_order(self) -> BlendedWindows:
        config = self.context.config
        places = self._start["places"] if self._start else {}
        return BlendedWindows(self._train, config.seed, config.data.shuffle, places)

    def _tokens_seen(self) -> int:
        """Return the tokens of all windows so far, with those of earlier stages."""
        earlier = self._start["tokens_seen"] if self._start else 0
        return earlier + self._windows.tokens_taken()

    def _own_part(self, windows: Sequence[T]) -> Sequence[T]:
        peers = self.context.peers
        count = len(windows)
        return windows[count * peers.rank // peers.size : count * (peers.rank + 1) // peers.size]

    def _samples(self, window: Window, sources: Sequence[TokenWindows]) -> list[Sample]:
        samples = []
        for span in window.spans:
            for ids in sources[window.source].sequences(span, self.context.config.data.mask_documents):
                sample = Sample(prompt_ids=ids[:1], response_ids=ids[1:], loss_mask=np.ones(len(ids) - 1, dtype=bool))
                sample.fill("source", window.source)
                samples.append(sample)
        return samples

    def _count(self, windows: Sequence[list[Sample]]) -> dict[str, float]:
        """Return this rank's part of the batch's totals."""
        counts = dict.fromkeys(["windows", "targets", "flops"], 0.0)
        counts |= {f"targets/{source}": 0.0 for source in range(len(self._train))}
        for samples in windows:
            counts["windows"] += bool(samples)
            for sample in samples:
                targets = len(sample.response_ids)
                counts["targets"] += targets
                counts[f"targets/{_source_of(sample)}"] += targets
                if self._shape:  # Attention costs less in a short document.
                    counts["flops"] += targets * self._shape.training_flops(targets)
        return counts

    def _assign_weights(self, windows: Sequence[list[Sample]], totals: dict[str, float]) -> None:
        """Weigh this rank's tokens within the whole batch, in which a window counts as one sequence."""
        aggregation = self.context.config.algo.loss_aggregation
        targets = [sum(len(sample.response_ids) for sample in samples) for samples in windows]
        own_fraction = sum(map(bool, windows)) / totals["windows"]
        if aggregation == "token-mean":
            own_fraction = sum(targets) / totals["targets"]
        weights = own_fraction * token_weights(targets, aggregation, self.longest)
        for samples, weight in zip(windows, weights, strict=True):
            for sample in samples:
                sample.fill("weight", weight)
                sample.fill("weight_in_source", 1 / totals[f"targets/{_source_of(sample)}"])

    def _open(self, data: DataConfig) -> tuple[list[TokenWindows], list[TokenWindows]]:
        """Return the sources that a `data` block trains on, and those that it holds out."""
        context = self.context
        model = context.model
        folder = model.files.folder if model.files else None
        return open_corpus(data, model.tokenizer, model.vocabulary, self.longest, context.cache, folder, context.ranks)

    def _held_out_set(self, name: str | None, sources: Sequence[TokenWindows]) -> HeldOutSet[Window]:
        windows = _held_out_windows(sources, self.context.config.eval.max_rows or DEFAULT_HELD_OUT_WINDOWS)
        if not any(self._samples(window, sources) for window in windows):
            of_set = f" of eval.sets.{name}" if name else ""
            raise ConfigError(
                f"Each held-out document{of_set} is a single token, so data.mask_documents leaves none to predict. "
                "Give other data."
            )
        return HeldOutSet(name, windows)

    def _score(self, engine: Engine, held_out: HeldOutSet[Window]) -> SetScores:
        sources = self._eval[held_out.name]
        windows = held_out.rows
        terms = cross_entropy_terms(infer_parts(self.context, engine, ACTOR, self._own_chunks(windows, sources)))
        means = sum_over_ranks(self.context, terms, len(windows))
        if len(sources) > 1:
            totals, counts = means["loss"]
            for number, name in enumerate(short_names(sources)):
                is_own = np.array([window.source == number for window in windows])
                means[f"sources/{name}/loss"] = Mean(totals, counts * is_own)
        return SetScores(held_out, means)

    def _own_chunks(self, windows: Sequence[Window], sources: Sequence[TokenWindows]) -> Iterator[list[Sample]]:
        """Yield this rank's samples of each chunk of the windows. A sample's `row` is its window's index."""
        chunk_size = ROWS_PER_RANK * self.context.peers.size
        for start in range(0, len(windows), chunk_size):
            samples = []
            for row in self._own_part(range(len(windows))[start : start + chunk_size]):
                for sample in self._samples(windows[row], sources):
                    sample.fill("row", row)
                    samples.append(sample)
            yield samples

    def _describe_reading(self) -> dict[str, str]:
        """Return the plan's lines on how much the run will have read by its end, in all and of each source."""
        done, _ = self.context.steps
        windows_left = (self.last_step(done) - done) * self.context.config.train.batch_size
        taken = self.rows_taken()
        windows_left = len(self.within_run(range(taken, taken + windows_left)))
        seen = self._tokens_seen()
        lines = {"tokens": f"up to {windows_left * self.longest:,}" + (f", after {seen:,} seen" if seen else "")}
        blend = self._windows
        for index, (source, order, share) in enumerate(zip(self._train, blend.orders, blend.shares, strict=True)):
            now = order.epochs(blend.counts[index])
            at_end = order.epochs(blend.counts[index] + round(share * windows_left))
            epochs = f"from {now:.3g} to {at_end:.3g}" if now else f"{at_end:.3g}"
            if len(self._train) == 1:
                lines["epochs"] = epochs
            else:
                facts = f"{len(source.tokens):,} tokens, {share:.1%} of the blend, {epochs} epochs"
                lines[f"source {index + 1}"] = f"{self._names[index]}: {facts}"
        return lines


def _held_out_windows(sources: Sequence[TokenWindows], limit: int) -> list[Window]:
    """Return up to `limit` windows: the first of each source, in proportion to its weight."""
    total_weight = sum(source.weight for source in sources)
    windows = []
    for number, source in enumerate(sources):
        whole = Stretches.whole(len(source.tokens))
        count = min(len(source), math.ceil(limit * source.weight / total_weight))
        windows += [Window(number, whole.window(index, source.length)) for index in range(count)]
    return windows[:limit]


def _source_of(sample: Sample) -> int:
    return int(sample.values["source"][0])


def _sums_by_source(per_target: Tensor, pack: Pack) -> dict[int, Tensor]:
    """Add up a tensor of [targets] for each source that the pack has."""
    sources = pack.values("source")
    present = sorted(set(map(_source_of, pack.samples)))
    return {source: per_target.where(sources == source, 0).sum() for source in present}


def _with_perplexity(figures: Figures) -> Figures:
    return figures | {"perplexity": _perplexity(figures["loss"])}


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger exponent would overflow.
