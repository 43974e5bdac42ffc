"""algo=pretrain: every token of a corpus, in windows of `data.max_length`. Attention crosses documents."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.next_token import NextToken
from trainers.data.corpus.windows import BlendedWindows, TokenWindows, open_corpus
from trainers.data.sample import Sample
from trainers.data.sources.source import joint_digest, source_name
from trainers.engines.base import Engine, Update
from trainers.reporting.preview import Preview

DEFAULT_LENGTH = 4096  # This is used if the model's context allows it.
DEFAULT_HELD_OUT_WINDOWS = 1024  # To evaluate on a share of a real corpus would take days.


class Pretrain(NextToken):
    """Each window is one sample, and counts as a row."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        model = context.model
        context.check_max_length(config.data.max_length)
        self.longest = config.data.max_length or min(model.context_length or DEFAULT_LENGTH, DEFAULT_LENGTH)

        model_folder = model.files.folder if model.files else None
        train, held_out = open_corpus(
            config.data, model.tokenizer, model.vocabulary, self.longest, context.cache, model_folder
        )
        context.data_digest = joint_digest(source.digest for source in train)
        self._windows = BlendedWindows(train, config.seed, config.data.shuffle)
        self._held_out = _held_out_samples(held_out, config.eval.max_rows or DEFAULT_HELD_OUT_WINDOWS)
        self._token_count = sum(len(source.tokens) for source in train)
        self.rows = sum(len(source) for source in train)
        self._peak_flops = (config.hw.peak_tflops or 0) * 1e12

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        if not self._peak_flops:
            self._peak_flops = self.context.device.peak_flops(engine.precision)
        samples = [_sample(self._windows.next()) for _ in self.next_positions()]
        self.step_metrics = {
            "tokens": sum(len(sample.response_ids) for sample in samples),
            "global_batch_size": len(samples),
            "epoch": self.rows_taken() / (self.rows or 1),
        }
        yield from self.update_on(samples, self.longest)

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if not self._held_out:
            return {}
        loss = self.mean_loss(engine, self._held_out)
        return {"eval/loss": loss, "eval/perplexity": _perplexity(loss)}

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        metrics = super().metrics(measured)
        shape = self.context.model.shape
        if shape and self._peak_flops:
            metrics["mfu"] = metrics["e2e_tps"] * shape.training_flops(self.longest) / self._peak_flops
        metrics["perplexity"] = _perplexity(metrics["loss"])
        return metrics

    def plan(self) -> dict[str, str]:
        config = self.context.config
        held_out_tokens = sum(len(sample.response_ids) for sample in self._held_out)
        evaluated = self.context.describe_eval(held_out_tokens)
        return {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {self._token_count:,} tokens, {evaluated}",
            "batch": f"{config.train.batch_size} sequences of {self.longest} tokens",
        }

    def preview(self, count: int) -> Preview:
        rows = []
        for number in range(1, count + 1):
            ids = self._windows.next()
            is_target = np.arange(len(ids)) > 0
            rows.append((f"sequence {number}", ids, is_target))
        return Preview(rows, {})

    def rows_taken(self) -> int:
        return sum(self._windows.counts)

    def sources(self) -> dict[str, Any]:
        return super().sources() | {
            "rows": None,  # They follow from the next two.
            "max_length": self.longest,
            "tokens": self._token_count,
            "tokenizer_size": len(self.context.model.tokenizer),
        }

    def state(self) -> dict[str, Any]:
        return {"counts": self._windows.counts}

    def load_state(self, state: dict[str, Any]) -> None:
        self._windows.counts = state["counts"]


def _held_out_samples(sources: Sequence[TokenWindows], limit: int) -> list[Sample]:
    """Return up to `limit` samples: the first windows of each source, in proportion to its weight."""
    total_weight = sum(source.weight for source in sources)
    samples = []
    for source in sources:
        count = min(len(source), math.ceil(limit * source.weight / total_weight))
        samples += [_sample(source[index]) for index in range(count)]
    return samples[:limit]


def _sample(window: np.ndarray) -> Sample:
    """Return a sample made of views, so that a rank reads only the windows that are its own."""
    return Sample(prompt_ids=window[:1], response_ids=window[1:], loss_mask=np.ones(len(window) - 1, dtype=bool))


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger exponent would overflow.
