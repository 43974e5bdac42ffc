"""The rows of a run on preferences: tokenized, checked, and described."""

import logging

import numpy as np

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import describe_sets, read_sets
from trainers.algorithms.supervised import check_cuts, prepare_export
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.chat.turns import TurnFinder
from trainers.data.sources.source import source_name
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.preferences import Flaw, PreferenceEncoder, PreferenceExample
from trainers.data.tokenized.sft import SftEncoder
from trainers.reporting.preview import Preview

log = logging.getLogger(__name__)

NAMED_ROWS = 3  # A warning names this many of the rows that it is about.


class PreferenceRows:
    """Flawed rows keep their places in the order. They are reported, and count in no mean."""

    def __init__(self, context: Context) -> None:
        config = context.config
        needs = config.algo.needs
        context.check_max_length(config.data.max_length)
        self._context = context
        self._scores_whole = needs.score_head
        self.max_length = config.data.max_length or context.model.context_length
        self._flaws = {
            Flaw.EMPTY: "a response is empty",
            Flaw.EQUAL: "both sides are equal",
            Flaw.CUT_TO_NOTHING: f"data.max_length={self.max_length} leaves nothing to tell apart or to train on",
        }
        self.chat = context.chat_formatter()
        turns = TurnFinder(self.chat, context.model.stop_ids)
        # A reward model is to read just what the template writes, as it will when it is used.
        sft = SftEncoder(config.data, turns, self.max_length, closes_last_turn=not self._scores_whole)
        encoder = PreferenceEncoder(sft, takes_labels=needs.includes("labels"), scores_whole=self._scores_whole)

        self._tables: list[Mixture[PreferenceExample]] = []
        self.train = self._read(config.data, "train", encoder)
        sets = read_sets(context, lambda data: self._read(data, "eval", encoder))
        self.held_out = [held_out.where(lambda example: example.flaw is Flaw.NONE) for held_out in sets]
        self.order = self.train.order(config.seed, config.data.shuffle)
        if self._scores_whole:
            self.chat.set_tokenizer_template(has_messages=bool(self.most("is_chat")))
        else:
            prepare_export(context.model, turns, self.train)

    def most(self, column: str) -> int:
        """Return the largest value of a column, over the training and the held-out rows."""
        return max(int(table.column(column).max()) for table in self._tables)

    def label_counts(self) -> tuple[int, int]:
        """Return how many good responses are trained on, and how many bad ones."""
        is_sound = self.train.column("flaw") == Flaw.NONE
        good = int(self.train.column("is_good")[is_sound].sum())
        return good, int(self.train.column("sides")[is_sound].sum()) - good

    def plan(self) -> dict[str, str]:
        config = self._context.config
        noun = "pairs" if (self.train.column("sides") == 2).all() else "rows"
        flawed = np.count_nonzero(self.train.column("flaw"))
        left_out = f" ({flawed:,} left out)" if flawed else ""
        evaluated = describe_sets(self._context, {held_out.name: len(held_out.rows) for held_out in self.held_out})
        return {
            "data": f"{source_name(config.data)}: {len(self.train):,} {noun}{left_out}, {evaluated}",
            "batch": f"{config.train.batch_size} {noun}",
            "lengths": f"up to {self.most('longest_side')} tokens for a prompt and its response",
        }

    def preview(self, count: int) -> Preview:
        rows = []
        remarks = []
        images = []
        for index in range(min(count, len(self.train))):
            example = self.train[index]
            origin = self.train.origin(index)
            remark = f"This row is left out: {self._flaws[example.flaw]}." if example.flaw else ""
            for side in example.sides:
                names = ("chosen", "rejected") if len(example.sides) == 2 else ("good", "bad")
                is_last = np.arange(len(side.ids)) == len(side.ids) - 1
                mask = is_last if self._scores_whole else side.is_target
                rows.append((f"{origin}, {names[not side.is_good]}", side.ids, mask))
                images.append(side.images)
                remarks.append(remark)
            if not example.sides:
                rows.append((origin, np.zeros(0, np.int32), np.zeros(0, bool)))
                images.append(())
                remarks.append(remark)
        columns = {"prompt tokens": "longest_prompt", "computed tokens": "packed"}
        return Preview(rows, {label: self.train.column(name) for label, name in columns.items()}, remarks, images)

    def _read(self, data: DataConfig, split: str, encoder: PreferenceEncoder) -> Mixture[PreferenceExample]:
        table = self._context.table(split, encoder, data)
        self._tables.append(table)
        key = data.key_of(split)
        check_cuts(self._context, table, key, self.max_length)
        flaws = table.column("flaw")
        for flaw, reason in self._flaws.items():
            indices = np.flatnonzero(flaws == flaw)
            if len(indices) == 0:
                continue
            places = "; ".join(table.origin(index) for index in indices[:NAMED_ROWS])
            more = f"; and {len(indices) - NAMED_ROWS:,} more" if len(indices) > NAMED_ROWS else ""
            if flaws.all():
                raise ConfigError(f"No row of {key} can be used. In {places}{more}, {reason}.")
            log.warning(
                f"{len(indices):,} of {len(table):,} rows of {key} are left out, since {reason}: {places}{more}."
            )
        return table
