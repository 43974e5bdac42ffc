"""algo=pretrain: every token of a corpus, in windows of `data.max_length`. Attention crosses documents."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.next_token import NextToken
from trainers.config.errors import ConfigError
from trainers.data.corpus.windows import BlendedWindows, open_corpus
from trainers.data.sample import Sample
from trainers.data.sources.source import joint_digest, source_name
from trainers.engines.base import Engine, Update
from trainers.reporting.preview import Preview

LENGTH = 4096  # by default, if the model's context allows
HELD_OUT = 1024  # windows, by default; a share of a real corpus would take days


class Pretrain(NextToken):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, model = context.config, context.model
        most = model.context_length
        self.longest = config.data.max_length or min(most or LENGTH, LENGTH)
        if most and self.longest > most:
            raise ConfigError(f"data.max_length={self.longest} exceeds the model's context of {most} tokens. Lower it.")
        folder = model.files.folder if model.files else None
        train, held_out = open_corpus(
            config.data, model.tokenizer, model.vocabulary, self.longest, context.cache, folder
        )
        context.data_digest = joint_digest(part.digest for part in train)
        self._blend = BlendedWindows(train, config.seed, config.data.shuffle)
        self.rows, self._tokens = sum(len(part) for part in train), sum(len(part.tokens) for part in train)
        total, limit = sum(part.weight for part in held_out), config.eval.max_rows or HELD_OUT
        shares = [(part, min(len(part), math.ceil(limit * part.weight / total))) for part in held_out]
        self._held_out = [_sample(part[index]) for part, count in shares for index in range(count)][:limit]
        self._peak = (config.hw.peak_tflops or 0) * 1e12

    def plan(self) -> dict[str, str]:
        config, count = self.context.config, sum(len(sample.response_ids) for sample in self._held_out)
        return {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {self._tokens:,} tokens, {self.context.describe_eval(count)}",
            "batch": f"{config.train.batch_size} sequences of {self.longest} tokens",
        }

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        config = self.context.config
        self._peak = self._peak or self.context.device.peak_flops(engine.precision)
        positions = self.within_run(range(self.rows_taken(), self.rows_taken() + config.train.batch_size))
        samples = [_sample(self._blend.next()) for _ in positions]
        self.step_metrics = {
            "tokens": sum(len(sample.response_ids) for sample in samples),
            "global_batch_size": len(samples),
            "epoch": self.rows_taken() / (self.rows or 1),
        }
        yield from self.update_on(samples, self.longest)

    def rows_taken(self) -> int:
        return sum(self._blend.counts)

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        metrics, shape = super().metrics(measured), self.context.model.shape
        if shape and self._peak:
            metrics["mfu"] = metrics["e2e_tps"] * shape.training_flops(self.longest) / self._peak
        return metrics | {"perplexity": _exp(metrics["loss"])}

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if not self._held_out:
            return {}
        loss = self.mean_loss(engine, self._held_out)
        return {"eval/loss": loss, "eval/perplexity": _exp(loss)}

    def preview(self, count: int) -> Preview:
        windows = [self._blend.next() for _ in range(count)]
        return Preview([(f"sequence {n}", ids, np.arange(len(ids)) > 0) for n, ids in enumerate(windows, 1)], {})

    def sources(self) -> dict[str, Any]:
        own = {"max_length": self.longest, "tokens": self._tokens, "tokenizer_size": len(self.context.model.tokenizer)}
        return super().sources() | {"rows": None, **own}

    def state(self) -> dict[str, Any]:
        return {"counts": self._blend.counts}

    def load_state(self, state: dict[str, Any]) -> None:
        self._blend.counts = state["counts"]


def _sample(window: np.ndarray) -> Sample:
    """Of views, so that a rank reads only the windows that are its own."""
    return Sample(window[:1], window[1:], np.ones(len(window) - 1, dtype=bool))


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))
