"""algo=sft: cross-entropy on the assistant's tokens."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import (
    HeldOutSet,
    SetScores,
    describe_sets,
    held_out_metrics,
    read_sets,
    sum_over_ranks,
)
from trainers.algorithms.inference import infer_batch
from trainers.algorithms.losses.aggregation import token_weights
from trainers.algorithms.next_token import NextToken, cross_entropy_terms
from trainers.algorithms.row_cursor import RowCursor
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.turns import TurnFinder
from trainers.data.sample import Sample, own_part
from trainers.data.sources.source import source_name
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.sft import SftEncoder, SftExample
from trainers.engines.base import ACTOR, Engine, Update
from trainers.models.source import ModelSource
from trainers.reporting.preview import Preview

log = logging.getLogger(__name__)


class Supervised(RowCursor, NextToken):
    """Each row is one sample, in which only the target tokens carry loss."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        context.check_max_length(config.data.max_length)
        chat = context.chat_formatter()
        turns = TurnFinder(chat, context.model.stop_ids)
        self._encoder = SftEncoder(config.data, turns, config.data.max_length or context.model.context_length)

        self._train = self._read(config.data, "train")
        self._held_out = read_sets(context, lambda data: self._read(data, "eval"))
        self._order = self._train.order(config.seed, config.data.shuffle)
        self.rows = len(self._train)
        held_out_lengths = [len(example.ids) for held_out in self._held_out for example in held_out.rows]
        self.longest = max([int(self._train.column("length").max()), *held_out_lengths])
        prepare_export(context.model, turns, self._train)

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        peers = self.context.peers
        batch = np.array([self._order[position] for position in self.next_positions()], dtype=int)
        self._cursor += len(batch)
        rows = batch[self._train.column("targets")[batch] > 0]
        targets = self._train.column("targets")[rows]
        aggregation = self.context.config.algo.loss_aggregation
        weights = token_weights(targets.tolist(), aggregation, self._encoder.max_length or self.longest)

        own = own_part(self._train.column("length")[rows], peers.rank, peers.size)
        samples = _samples([self._train[row] for row in rows[own]])
        for sample, weight in zip(samples, weights[own], strict=True):
            sample.fill("weight", weight)
        self.step_metrics = {
            "tokens": round(peers.sum(sum(sample.length for sample in samples))),
            "global_batch_size": len(batch),
            "epoch": self._cursor / len(self._train),
            "data/target_tokens": int(targets.sum()),
            "data/cut_rows": int(self._train.column("is_cut")[batch].sum()),
            "data/rows_without_target": len(batch) - len(rows),
        }
        if len(rows):
            yield Update(samples, self.loss)

    def evaluate(self, engine: Engine) -> dict[str, float]:
        return held_out_metrics([self._score(engine, held_out) for held_out in self._held_out])

    def plan(self) -> dict[str, str]:
        config = self.context.config
        tokens = self._train.column("length").sum()
        targets = self._train.column("targets").sum()
        evaluated = describe_sets(self.context, {held_out.name: len(held_out.rows) for held_out in self._held_out})
        return {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {len(self._train):,} rows, {evaluated}",
            "batch": f"{config.train.batch_size} rows",
            "lengths": f"up to {self.longest} tokens; {targets:,} of all {tokens:,} carry loss",
        }

    def preview(self, count: int) -> Preview:
        examples = list(itertools.islice(self._train, count))
        rows = [(self._train.origin(index), example.ids, example.is_target) for index, example in enumerate(examples)]
        lengths = {"tokens": self._train.column("length"), "trained": self._train.column("targets")}
        return Preview(rows, lengths, images=[example.images for example in examples])

    def _score(self, engine: Engine, held_out: HeldOutSet[SftExample]) -> SetScores:
        samples = []
        for row, example in enumerate(held_out.rows):
            sample = example.sample()
            if sample:
                sample.fill("row", row)
                samples.append(sample)
        terms = cross_entropy_terms(infer_batch(self.context, engine, ACTOR, samples))
        return SetScores(held_out, sum_over_ranks(self.context, terms, len(held_out.rows)))

    def _read(self, data: DataConfig, split: str) -> Mixture[SftExample]:
        table = self.context.table(split, self._encoder, data)
        key = data.key_of(split)
        max_length = self._encoder.max_length
        check_cuts(self.context, table, key, max_length)
        has_no_target = table.column("targets") == 0
        if has_no_target.all():
            fix = "Each needs an assistant's turn, or some text."
            if table.column("is_cut").any():
                fix = f"Raise data.max_length={max_length}."
            raise ConfigError(f"No row of {key} has a token to train on. {fix}")
        _warn_of_rows(table, has_no_target, f"of {key} have no token to train on")
        return table


def prepare_export(model: ModelSource, turns: TurnFinder, rows: Mixture[Any]) -> None:
    """Make the exported model format and end its turns as it is trained to."""
    has_messages = bool(rows.column("is_chat").any())
    turns.chat.set_tokenizer_template(has_messages)
    if has_messages and turns.closing_token:
        model.end_with(turns.closing_token)
    if rows.column("has_calls").any() and turns.call_closing_token:
        model.end_with(turns.call_closing_token, ends_reply=False)


def check_cuts(context: Context, table: Mixture[Any], key: str, max_length: int | None) -> None:
    """Rows are cut only if the user has set a length, and never in silence."""
    limit = f"data.max_length={max_length}"
    is_cut = table.column("is_cut")
    if is_cut.any() and not context.config.data.max_length:
        raise ConfigError(
            f"{is_cut.sum():,} of {len(table):,} rows of {key} exceed the model's context of "
            f"{max_length} tokens. The first is {table.origin(is_cut.argmax())}. "
            f"Shorten them, or set {limit} to cut them: a row that is cut does not teach the model to stop."
        )
    _warn_of_rows(table, is_cut, f"of {key} are cut at {limit}")


def _warn_of_rows(table: Mixture[Any], is_affected: np.ndarray, problem: str) -> None:
    if is_affected.any():
        first = table.origin(int(is_affected.argmax()))
        log.warning(f"{is_affected.sum():,} of {len(table):,} rows {problem}. The first is {first}.")


def _samples(examples: Iterable[SftExample]) -> list[Sample]:
    """Return the samples of those examples that have a token to train on."""
    samples = (example.sample() for example in examples)
    return [sample for sample in samples if sample]
