"""One training step: the algorithm's updates, applied by the engine and measured."""

import math
from collections.abc import Sequence
from statistics import fmean

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.engines.base import ACTOR, Engine, Update
from trainers.gradients import GradientWatch
from trainers.models.lora import dropout
from trainers.optim.schedule import learning_rate
from trainers.reporting.base import Metrics


class StepRunner:
    """Takes one step at a time, and knows how far the weights have moved within it."""

    def __init__(self, context: Context, algorithm: Algorithm, engine: Engine) -> None:
        self._context = context
        self._algorithm = algorithm
        self._engine = engine
        self.gradients = GradientWatch(engine, algorithm.is_learned)
        self.updates_ahead = 0  # The weights have had this many updates since the last whole step. The loop resets it.
        self.is_mid_update = False  # An error has left the engine with a part of an update, which nothing may save.

    def run(self, step: int, total_steps: int) -> Metrics:
        """Take the step, and return its metrics."""
        timer = self._context.timer
        lr = learning_rate(self._context.config.optim, step, total_steps)
        timer.pop_seconds()  # An evaluation's time belongs to no step.
        self._context.peers.coordinator.pop_wait_seconds()

        with timer("all"):
            updates = enumerate(self._algorithm.batches(self._engine, step))
            results = [self._update(update, lr, (step, number)) for number, update in updates]
        return self._metrics(results, lr)

    def _update(self, update: Update, lr: float, place: tuple[int, int]) -> Metrics:
        """Apply one update, and return its metrics. There are none if it was skipped."""
        context = self._context
        context.progress("updating", 0, 0)
        context.peers.barrier()  # A rank that has failed to make its batch can still call the others away.
        try:
            with context.timer("update"), dropout.during_update(context.config.seed, *place):
                result = self._engine.update(update, lr * self._engine.roles[update.role].lr_scale)
        except Exception:
            self.is_mid_update = self._engine.may_have_stepped
            raise
        if result:
            self.updates_ahead += 1
        self.gradients.note(update, result)
        return _named_for_role(update.role, result)

    def _metrics(self, results: Sequence[Metrics], lr: float) -> Metrics:
        context = self._context
        # A step that made no update has no loss. NaN stands in for it, and what is worked out from that is left out.
        measured = {"loss": math.nan, "grad_norm": math.nan, "timing/update": 0.0}
        measured |= _means(results)
        measured |= context.timer.pop_seconds()
        world = context.peers.world
        peak_bytes = world.all_reduce_max({"peak": context.device.peak_bytes()})["peak"]
        wait_seconds = world.sum(world.coordinator.pop_wait_seconds())

        metrics = self._algorithm.metrics(measured)
        if math.isnan(measured["grad_norm"]):
            metrics = {name: value for name, value in metrics.items() if not math.isnan(value)}
        return metrics | {
            "lr": lr,
            "updates": sum("grad_norm" in result for result in results),
            "skipped_updates": self._engine.take_skipped(),
            "world_size": world.size,
            "memory/peak_gib": peak_bytes / 2**30,
            "timing/idle": wait_seconds / world.size,
        }


def _named_for_role(role: str, result: Metrics) -> Metrics:
    """Return the metrics with the role before each plain name. Plain names, such as `loss`, are left to the actor."""
    if role == ACTOR:
        return result
    return {name if "/" in name else f"{role}/{name}": value for name, value in result.items()}


def _means(results: Sequence[Metrics]) -> Metrics:
    """Return each metric's mean over the updates that have it."""
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}
