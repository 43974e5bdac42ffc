"""algo=sft: cross-entropy on the assistant's tokens."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from trainers.algorithms.context import Context
from trainers.algorithms.next_token import NextToken
from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.sample import Sample
from trainers.data.sources.source import source_name
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.sft import SftEncoder, SftExample
from trainers.engines.base import Engine, Update
from trainers.reporting.preview import Preview

log = logging.getLogger(__name__)


class Supervised(NextToken):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, model = context.config, context.model
        limit, most = config.data.max_length, model.context_length
        if limit and most and limit > most:
            raise ConfigError(f"data.max_length={limit} exceeds the model's context of {most} tokens. Lower it.")
        turns = TurnFinder(ChatFormatter(config.data, model.tokenizer, context.day), model.stop_ids)
        self._demonstrator = SftEncoder(config.data, turns, limit or most)
        self._train = self._read("train")
        self._held_out = list(self._read("eval")) if config.data.eval else []
        self.longest = max([int(self._train.column("length").max()), *(len(one.ids) for one in self._held_out)])
        self.rows, self._stream = len(self._train), self._train.stream(config.seed, config.data.shuffle)
        self._cursor = 0
        turns.chat.set_tokenizer_template(has_messages := bool(self._train.column("is_chat").any()))
        if has_messages and turns.closing_token:
            model.end_with(turns.closing_token)
        if self._train.column("has_calls").any() and turns.call_closing_token:
            model.end_with(turns.call_closing_token, ends_reply=False)

    def plan(self) -> dict[str, str]:
        config = self.context.config
        tokens, targets = self._train.column("length").sum(), self._train.column("targets").sum()
        evaluated = self.context.describe_eval(len(self._held_out))
        return {
            "model": self.context.model.describe(),
            "data": f"{source_name(config.data)}: {len(self._train):,} rows, {evaluated}",
            "batch": f"{config.train.batch_size} rows",
            "lengths": f"up to {self.longest} tokens; {targets:,} of all {tokens:,} carry loss",
        }

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        config = self.context.config
        positions = self.within_run(range(self._cursor, self._cursor + config.train.batch_size))
        batch = [self._stream[position] for position in positions]
        self._cursor += len(batch)
        samples = _samples(batch)
        self.step_metrics = {
            "tokens": sum(len(s.prompt_ids) + len(s.response_ids) for s in samples),
            "global_batch_size": len(batch),
            "epoch": self._cursor / len(self._train),
            "data/target_tokens": int(sum(s.loss_mask.sum() for s in samples)),
            "data/cut_rows": sum(one.is_cut for one in batch),
            "data/rows_without_target": len(batch) - len(samples),
        }
        yield from self.update_on(samples, self._demonstrator.max_length or self.longest)

    def rows_taken(self) -> int:
        return self._cursor

    def evaluate(self, engine: Engine) -> dict[str, float]:
        return {"eval/loss": self.mean_loss(engine, _samples(self._held_out))} if self._held_out else {}

    def preview(self, count: int) -> Preview:
        rows = [
            (self._train.origin(i), self._train[i].ids, self._train[i].is_target)
            for i in range(len(self._train))[:count]
        ]
        return Preview(rows, {"tokens": self._train.column("length"), "trained": self._train.column("targets")})

    def state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def load_state(self, state: dict[str, Any]) -> None:
        self._cursor = state["cursor"]

    def _read(self, split: str) -> Mixture[SftExample]:
        table, key = self.context.table(split, self._demonstrator), f"data.{split}"
        limit = f"data.max_length={self._demonstrator.max_length}"
        cut, empty = table.column("is_cut"), table.column("targets") == 0
        if cut.any() and not self.context.config.data.max_length:
            raise ConfigError(
                f"{cut.sum():,} of {len(table):,} rows of {key} exceed the model's context of "
                f"{self._demonstrator.max_length} tokens. The first is {table.origin(cut.argmax())}. "
                f"Shorten them, or set {limit} to cut them: a row that is cut does not teach the model to stop."
            )
        if empty.all():
            fix = f"Raise {limit}." if cut.any() else "Each needs an assistant's turn, or some text."
            raise ConfigError(f"No row of {key} has a token to train on. {fix}")
        for some, what in ((cut, f"are cut at {limit}"), (empty, "have no token to train on")):
            if some.any():
                first = table.origin(some.argmax())
                log.warning(f"{some.sum():,} of {len(table):,} rows of {key} {what}. The first is {first}.")
        return table


def _samples(demonstrations: Iterable[SftExample]) -> list[Sample]:
    return [sample for one in demonstrations if (sample := one.sample())]
