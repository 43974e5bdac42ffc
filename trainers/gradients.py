"""What a run's gradients say of it: whether it learns, and whether its weights are still sound.

An update that ruins the weights looks like any other. Only the next gradient shows it: that is not finite, or, where
the activations have overflowed into a constant, exactly zero.
"""

import math
from collections.abc import Mapping

from trainers.config.errors import Diverged
from trainers.engines.base import ACTOR, Engine, Update


class GradientWatch:
    """Every rank makes each call, and gets the same answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._good_updates: dict[str, tuple[Update, float]] = {}  # each role's latest with a gradient, and its loss
        self._trained_roles: set[str] = set()  # in this step
        self._has_gradient = True  # the latest step

    def note(self, update: Update, result: Mapping[str, float]) -> None:
        if result.get("grad_norm"):
            self._good_updates[update.role] = update, result["loss"]
            self._trained_roles.add(update.role)

    def end_step(self) -> bool:
        """Return whether the step had a gradient, and no role had only gradients that were not finite."""
        trained, self._trained_roles = self._trained_roles, set()
        self._has_gradient = bool(trained) and trained.issuperset(self._engine.diverging_roles())
        return self._has_gradient

    def require_sound_weights(self, held_out: Mapping[str, float]) -> None:
        """Raise Diverged if the run ends on ruined weights. It may change the optimizer's state, so save first."""
        for role in self._engine.diverging_roles():
            if role not in self._good_updates or self._is_ruined(role):
                raise Diverged(f"Its last update was skipped: {self._engine.last_skip}")
        if ACTOR not in self._good_updates:
            return
        if not math.isfinite(held_out.get("eval/loss", 0.0)) and self._is_ruined(ACTOR):
            raise Diverged("The held-out loss is not finite. Lower optim.lr.")
        if not self._has_gradient and self._is_ruined(ACTOR):
            raise Diverged("The model has lost its gradient, also on a batch that had one. Lower optim.lr.")

    def _is_ruined(self, role: str) -> bool:
        """One bad batch has the same signs as ruined weights. A batch that was good before tells the two apart."""
        update, earlier_loss = self._good_updates[role]
        result = self._engine.update(update, 0.0)
        if not result:
            return role in self._engine.diverging_roles()
        # A batch that has been learned may have no gradient either, but its loss has fallen.
        return not result["grad_norm"] and result["loss"] > earlier_loss
