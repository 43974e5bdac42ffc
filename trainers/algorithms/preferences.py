"""What DPO, KTO and reward models share: rows of good and bad responses, and a loss that is a mean over them."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers.algorithms.context import Context
from trainers.algorithms.held_out import Figures, HeldOutSet, SetScores, Term, held_out_metrics, sum_over_ranks
from trainers.algorithms.inference import infer_own
from trainers.algorithms.losses import preference
from trainers.algorithms.preference_rows import PreferenceRows
from trainers.algorithms.row_cursor import RowCursor
from trainers.config.errors import ConfigError
from trainers.data.pack import Pack
from trainers.data.sample import Pair, Unit, own_part, samples_of
from trainers.data.tokenized.preferences import Flaw, PreferenceExample
from trainers.engines.base import ACTOR, REFERENCE, Engine, Loss, Role, Update
from trainers.planning.shape import Shape
from trainers.reporting.preview import Preview

# A pack's figures by name. Each has a value and a weight for every pair, or for every sample where there are no pairs.
UnitFigures = Mapping[str, tuple[Tensor, Tensor]]


class Objective(NamedTuple):
    """A rank's part of a batch, and what to make of the model's output on a pack of it."""

    units: Sequence[Unit]
    loss: Loss  # The pack's part of the batch's loss, and of its metrics.
    figures: Callable[[Any, Pack], UnitFigures]  # The same before they are added up, for an evaluation.


class OwnRows(NamedTuple):
    """A rank's run of the rows of a batch."""

    examples: list[PreferenceExample]
    previous: PreferenceExample  # The row before these. Before the batch's first comes its last.
    total: int  # The rows of the whole batch.
    start: int  # The place of the first of these in it.


class Preferences(RowCursor):
    """A subclass writes `objective`, which serves training and evaluation alike."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.data = PreferenceRows(context)
        self.rows = len(self.data.train)
        self.longest = self.longest_sample()

        algo = context.config.algo
        self.evaluated_with = algo.frozen_roles
        self._reference_files = None
        if algo.reference_path:
            model = context.model
            self._reference_files = model.open_language_model("algo.reference_path", algo.reference_path, self.longest)
        self._refuse_to_evaluate_the_reference()

    @abstractmethod
    def objective(self, engine: Engine, rows: OwnRows) -> Objective:
        """Return the samples or pairs of these rows, with all that the loss reads in place, and that loss."""

    def longest_sample(self) -> int:
        return self.data.most("longest_side")

    def roles(self) -> dict[str, Role]:
        model = self.context.model
        roles = {ACTOR: Role(functools.partial(model.policy, 1.0, self.longest), trainable=True)}
        if self._reference_files:
            build = functools.partial(model.frozen, self._reference_files, 1.0, self.longest)
            roles[REFERENCE] = Role(build, trainable=False, is_saved=False)
        elif REFERENCE in self.evaluated_with:
            build = functools.partial(model.policy, 1.0, self.longest, trainable=False)
            roles[REFERENCE] = Role(build, trainable=False, is_saved=False, is_actors_base=model.is_reference_the_base)
        return roles

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        table = self.data.train
        batch = np.array([self.data.order[position] for position in self.next_positions()], dtype=int)
        self._cursor += len(batch)
        sound = batch[table.column("flaw")[batch] == Flaw.NONE]
        self.step_metrics = {
            "tokens": int(table.column("length")[sound].sum()),
            "global_batch_size": len(sound),
            "epoch": self._cursor / len(table),
            "data/cut_rows": int(table.column("is_cut")[batch].sum()),
            "data/rows_without_target": len(batch) - len(sound),
        }
        if len(sound):
            objective = self.objective(engine, self._own_rows(table, sound, table.column("packed")[sound]))
            yield Update(objective.units, objective.loss)

    def evaluate(self, engine: Engine) -> dict[str, float]:
        scores = [self._score(engine, held_out) for held_out in self.data.held_out]
        return held_out_metrics(scores, self.finish_figures)

    def finish_figures(self, figures: Figures) -> Figures:
        """Return the figures of some held-out rows, with those that follow from them."""
        return figures

    def store_reference_log_probs(self, engine: Engine, units: Sequence[Unit]) -> None:
        """Give this rank's samples their `reference_log_prob`, in the packs that the actor will have."""
        with self.context.timer("reference_model"):
            for pack, output in infer_own(self.context, engine, REFERENCE, units):
                pack.set_values("reference_log_prob", output.log_probs)

    def describe_loss(self) -> str:
        """Return the plan's words for the loss and its settings."""
        return self.context.config.algo.name

    def plan(self) -> dict[str, str]:
        lines = {"model": self.context.model.describe(), **self.data.plan(), "loss": self.describe_loss()}
        if REFERENCE in self.evaluated_with:
            lines["reference"] = self.context.config.algo.reference_path or "the model that training starts from"
        return lines

    def preview(self, count: int) -> Preview:
        return self.data.preview(count)

    def fetch(self) -> None:
        super().fetch()
        if self._reference_files:
            self._reference_files.fetch_weights()

    def other_shapes(self) -> dict[str, Shape]:
        shape = self._reference_files.shape() if self._reference_files else None
        return {REFERENCE: shape} if shape else {}

    def demand(self) -> tuple[Shape, int] | None:
        shape = self.context.model.shape
        is_paired = self.context.config.algo.needs.includes("pairs")
        return (shape, self.data.most("packed") if is_paired else self.longest) if shape else None

    def _score(self, engine: Engine, held_out: HeldOutSet[PreferenceExample]) -> SetScores:
        """Each set is one batch."""
        sizes = np.array([sum(len(side.ids) for side in example.sides) for example in held_out.rows])
        own = self._own_rows(held_out.rows, np.arange(len(sizes)), sizes)
        objective = self.objective(engine, own)
        samples = [sample for unit in objective.units for sample in samples_of(unit)]
        rows = [row for row, example in enumerate(own.examples, own.start) for _ in example.sides]
        row_of = dict(zip(samples, rows, strict=True))

        terms = []
        for pack, output in infer_own(self.context, engine, ACTOR, objective.units):
            for figure, (values, weights) in objective.figures(output, pack).items():
                first_samples = pack.samples[:: len(pack.samples) // len(values)]  # one of each unit
                for sample, value, weight in zip(first_samples, values.tolist(), weights.tolist(), strict=True):
                    terms.append(Term(row_of[sample], figure, value * weight, weight))
        return SetScores(held_out, sum_over_ranks(self.context, terms, len(sizes)))

    def _own_rows(self, table: Sequence[PreferenceExample], batch: np.ndarray, sizes: np.ndarray) -> OwnRows:
        """Read this rank's part of a batch, which is given as indices into the table."""
        own = own_part(sizes, self.context.peers.rank, self.context.peers.size)
        return OwnRows([table[index] for index in batch[own]], table[batch[own.start - 1]], len(batch), own.start)

    def _refuse_to_evaluate_the_reference(self) -> None:
        config = self.context.config
        is_own_reference = REFERENCE in self.evaluated_with and not (self._reference_files or config.eval.checkpoint)
        if config.command == "evaluate" and is_own_reference:
            raise ConfigError(
                f"algo={config.algo.name} compares a model with its reference, and here the two are the same. Give the "
                "model that training started from as algo.reference_path, or a checkpoint as eval.checkpoint."
            )


def pair_objective(pairs: Sequence[Pair], total: int, score: Callable[[Any, Pack], tuple[Tensor, Tensor]]) -> Objective:
    """Return the objective of a batch of `total` pairs. `score` gives a pack's losses and rewards."""

    def figures(output: Any, pack: Pack) -> UnitFigures:
        losses, rewards = score(output, pack)
        chosen, rejected = rewards.unbind(1)
        per_pair = {
            "loss": losses,
            "accuracy": preference.accuracy(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        weights = torch.ones_like(losses)
        return {name: (values, weights) for name, values in per_pair.items()}

    def loss(output: Any, pack: Pack) -> tuple[Tensor, Mapping[str, Tensor]]:
        means = {name: values.sum() / total for name, (values, _) in figures(output, pack).items()}
        mean_loss = means.pop("loss")
        return mean_loss, {f"preference/{name}": mean for name, mean in means.items()}

    return Objective(pairs, loss, figures)
