"""algo=reward_model: a score head on the last token learns to rank the sides of each pair."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from torch import Tensor

from trainers.algorithms.base import gathering_for
from trainers.algorithms.context import Context
from trainers.algorithms.losses import preference
from trainers.algorithms.preferences import Objective, OwnRows, Preferences, pair_objective
from trainers.data.pack import Pack
from trainers.data.sample import Pair, Sample
from trainers.engines.base import ACTOR, Engine, Role
from trainers.models.hf.classifier import ClassifierExport


class RewardModelling(Preferences):
    """It trains the Bradley-Terry model, and exports a stock sequence classifier."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.data.most("is_chat"):  # Whoever applies the template must get the text that was trained on.
            context.model.tokenizer.chat_template = self.data.chat.concatenating_template()
        self._export = ClassifierExport(context.model, rows_end_with_pad=bool(self.data.most("ends_with_pad")))

    def roles(self) -> dict[str, Role]:
        return {ACTOR: Role(functools.partial(self.context.model.scorer, self.longest), trainable=True)}

    def objective(self, engine: Engine, rows: OwnRows) -> Objective:
        pairs = [Pair(*(_scored(side.ids, example.margin) for side in example.sides)) for example in rows.examples]
        return pair_objective(pairs, rows.total, self.score_pairs)

    def score_pairs(self, scores: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Return the pack's losses [pairs] and rewards [pairs, 2]. `scores` is [samples]."""
        rewards = scores.view(-1, 2)
        chosen, rejected = rewards.unbind(1)
        losses = preference.bradley_terry(chosen - rejected, wanted=pack.sample_values("margin")[::2])
        losses = losses + self.context.config.algo.center_coef * (chosen + rejected).square()
        return losses, rewards

    def describe_loss(self) -> str:
        center_coef = self.context.config.algo.center_coef
        margins = ", with the rows' margins" if self.data.train.column("margin").any() else ""
        return f"Bradley-Terry{margins}" + (f", centred by {center_coef:g}" if center_coef else "")

    def writer(self, engine: Engine) -> AbstractContextManager[Callable[[Path], None]]:
        save = functools.partial(self._export.save, engine.structure(ACTOR).hf_model)
        return gathering_for(save, engine.weights(ACTOR))


def _scored(ids: np.ndarray, margin: float) -> Sample:
    """Return a sample with one stand-in target, before which stands the value of the whole text."""
    sample = Sample(prompt_ids=ids, response_ids=np.zeros(1, np.int32), loss_mask=np.ones(1, bool))
    sample.fill("margin", margin)
    return sample
