"""What a run's gradients say of it: whether it learns, and whether its weights are still sound.

An update that ruins the weights looks like any other. Only the next gradient, which is then not finite, shows it.
"""

import math
from collections.abc import Mapping

from trainers.config.errors import Diverged
from trainers.engines.base import ACTOR, Engine, Update


class GradientWatch:
    """Every rank makes each call, and gets the same answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._good_updates: dict[str, Update] = {}  # each role's latest that had a gradient
        self._trained_roles: set[str] = set()  # in this step

    def note(self, update: Update, result: Mapping[str, float]) -> None:
        if result.get("grad_norm"):
            self._good_updates[update.role] = update
            self._trained_roles.add(update.role)

    def end_step(self) -> bool:
        """Return whether the step had a gradient, and no role had only gradients that were not finite."""
        trained, self._trained_roles = self._trained_roles, set()
        return bool(trained) and trained.issuperset(self._engine.diverging_roles())

    def require_sound_weights(self, held_out: Mapping[str, float]) -> None:
        """Raise Diverged if the run ends on ruined weights. It may change the optimizer's state, so save first."""
        suspects = self._engine.diverging_roles()
        cause = f"Its last update was skipped: {self._engine.last_skip}"
        if not (suspects or math.isfinite(held_out.get("eval/loss", 0.0))):
            suspects = [ACTOR]
            cause = "The held-out loss is not finite. Lower optim.lr."
        for role in suspects:
            # One bad batch has the same signs. A batch that was good before tells the two apart.
            good_update = self._good_updates.get(role)
            if not (good_update and self._engine.update(good_update, 0.0)):
                raise Diverged(cause)
