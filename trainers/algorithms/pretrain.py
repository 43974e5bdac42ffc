"""algo=pretrain: every token of a corpus, in windows of `data.max_length`.

Every rank works out where a batch's windows are, and reads the tokens and the documents' bounds of only its own.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.inference import ROWS_PER_RANK
from trainers.algorithms.losses.aggregation import token_weights
from trainers.algorithms.next_token import NextToken
from trainers.config.errors import ConfigError
from trainers.data.corpus.order import BlendedWindows, Window
from trainers.data.corpus.stretches import Stretches
from trainers.data.corpus.windows import TokenWindows, open_corpus, short_names
from trainers.data.pack import Pack
from trainers.data.sample import Sample
from trainers.data.sources.source import joint_digest, source_name
from trainers.engines.base import ACTOR, Engine, Update
from trainers.models.causal_lm import PolicyOutput
from trainers.reporting.preview import Preview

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

        model_folder = model.files.folder if model.files else None
        self._train, self._eval = open_corpus(
            config.data, model.tokenizer, model.vocabulary, self.longest, context.cache, model_folder, context.ranks
        )
        context.data_digest = joint_digest(source.digest for source in self._train)
        self._names = short_names(self._train)
        self._held_out = _held_out_windows(self._eval, config.eval.max_rows or DEFAULT_HELD_OUT_WINDOWS)
        if self._held_out and not any(self._samples(window, self._eval) for window in self._held_out):
            raise ConfigError(
                "Each held-out document is a single token, so data.mask_documents leaves none to predict. "
                "Give other data."
            )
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
        if not self._held_out:
            return {}
        sums = self._held_out_sums(engine)
        losses = [sums[f"loss/{source}"] for source in range(len(self._eval))]
        targets = [sums[f"targets/{source}"] for source in range(len(self._eval))]
        loss = sum(losses) / sum(targets)
        metrics = {"eval/loss": loss, "eval/perplexity": _perplexity(loss)}
        if len(self._eval) > 1:
            for name, source_loss, count in zip(short_names(self._eval), losses, targets, strict=True):
                if count:
                    metrics[f"eval/sources/{name}/loss"] = source_loss / count
        return metrics

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(measured)
        if self._shape and self._peak_flops:
            metrics["mfu"] = metrics["e2e_tps"] * self._step_flops / metrics["tokens"] / self._peak_flops
        metrics["perplexity"] = _perplexity(metrics.get("cross_entropy", metrics["loss"]))
        return metrics

    def plan(self) -> dict[str, str]:
        config = self.context.config
        evaluated = self.context.describe_eval(sum(window.tokens for window in self._held_out))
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

    def _own_part(self, windows: Sequence[Window]) -> Sequence[Window]:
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

    def _held_out_sums(self, engine: Engine) -> dict[str, float]:
        """Return each held-out source's summed loss and number of targets, over all ranks."""
        peers = self.context.peers
        sums = {f"{name}/{source}": 0.0 for source in range(len(self._eval)) for name in ("loss", "targets")}
        chunk_size = ROWS_PER_RANK * peers.size
        for start in range(0, len(self._held_out), chunk_size):
            peers.stop_if_asked()
            own = self._own_part(self._held_out[start : start + chunk_size])
            samples = [sample for window in own for sample in self._samples(window, self._eval)]
            for sample in samples:
                sums[f"targets/{_source_of(sample)}"] += len(sample.response_ids)
            for pack, output in engine.infer(ACTOR, samples):
                for source, loss in _sums_by_source(-output.log_probs, pack).items():
                    sums[f"loss/{source}"] += loss.item()
        peers.barrier()
        return peers.all_reduce_dict(sums)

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


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger exponent would overflow.
