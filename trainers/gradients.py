"""Whether a run's weights are still sound. Only sound ones are saved, so a checkpoint never gives way to a worse one.

An update that ruins the weights looks like any other. Only the next gradient shows it: that is not finite, or, where
the activations have overflowed into a constant, exactly zero. One bad batch has the same signs, so the weights are
tried on a batch that was good before.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping

from trainers.config.errors import Diverged
from trainers.engines.base import Engine, Update


class GradientWatch:
    """Every rank makes each call, and gets the same answer."""

    def __init__(self, engine: Engine, is_learned: Callable[[float, float], bool]) -> None:
        """`is_learned` tells from a batch's loss, and its loss before, whether it may rightly have no gradient."""
        self._engine = engine
        self._is_learned = is_learned
        self._good_updates: dict[str, tuple[Update, float]] = {}  # Each role's latest with a gradient, and its loss.
        self._unproven: set[str] = set()  # The roles that have had no gradient since `start_watch`.
        self._updated_roles: set[str] = set()

    @property
    def has_seen_gradient(self) -> bool:
        return bool(self._good_updates)

    @property
    def has_seen_gradient_of_each_role(self) -> bool:
        return self.has_seen_gradient and self._updated_roles == self._good_updates.keys()

    def note(self, update: Update, result: Mapping[str, float]) -> None:
        """Remember an update that has been applied, if it had a gradient."""
        self._updated_roles.add(update.role)
        if result.get("grad_norm"):
            self._good_updates[update.role] = (update, result["loss"])
            self._unproven.discard(update.role)

    def start_watch(self) -> None:
        """Let the updates that follow show whether the weights are sound as they are now."""
        self._unproven = set(self._good_updates)

    def end_watch(self) -> None:
        """Raise Diverged if they are ruined. They are tried only if no gradient has shown them sound meanwhile."""
        if self._unproven:
            self.require_sound_weights()

    def require_sound_weights(self) -> None:
        """Raise Diverged if the weights of any role are ruined. It changes nothing."""
        for role, (update, earlier_loss) in self._good_updates.items():
            # One sample on each rank is nearly always enough to show a gradient.
            if not self._failed_trial(dataclasses.replace(update, samples=update.samples[:1])):
                continue
            result = self._failed_trial(update)
            if not result:
                continue
            if result["grad_norm"] != 0:
                raise Diverged(f"The {role}'s gradient is no longer finite on a batch that was good. Lower optim.lr.")
            if not self._is_learned(result["loss"], earlier_loss):
                raise Diverged(f"The {role} has lost its gradient on a batch that had one. Lower optim.lr.")

    def _failed_trial(self, update: Update) -> dict[str, float] | None:
        """Return the trial's result if its gradient is zero or not finite, and None otherwise."""
        result = self._engine.trial(update)
        if result is None or 0 < result["grad_norm"] < math.inf:
            return None
        return result
