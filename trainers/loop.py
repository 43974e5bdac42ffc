"""The one loop. It never asks which algorithm, engine or vendor it has."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint.export import export
from trainers.checkpoint.store import Checkpoints
from trainers.config.errors import CannotLearn
from trainers.engines.base import ACTOR, Engine
from trainers.engines.schedule import learning_rate
from trainers.ranks.peers import Stop
from trainers.reporting.base import Metrics, Sink


@dataclass
class Loop:
    context: Context
    algorithm: Algorithm
    engine: Engine
    checkpoints: Checkpoints
    sinks: Sequence[Sink]
    steps: int
    done: int = 0
    unreported: Metrics | None = None  # of step `done`, until its evaluation is over
    state: dict[str, Any] = field(default_factory=dict)  # the algorithm's, after step `done`

    def run(self) -> None:
        """Raises Stop if it is asked to, once it has saved. That comes between steps, or before a step's updates."""
        self.done, self.state = self.checkpoints.step or 0, copy.deepcopy(self.algorithm.state())
        self.unreported = {} if self.checkpoints.step is None else self.checkpoints.unreported
        self.context.progress = self._show
        try:
            self._evaluate_and_report()
            while self.done < self.steps:
                self.context.peers.stop_if_asked()
                self.unreported = self._step(self.done + 1)
                self.done, self.state = self.done + 1, copy.deepcopy(self.algorithm.state())
                self._evaluate_and_report()
                if self.checkpoints.is_due(self.done):
                    self._save()
        except Stop:
            if self.done:
                self._save()
            raise
        except CannotLearn as reason:
            self._report({})
            if not self.done:
                raise
            self._finish()
            raise CannotLearn(f"{reason} The run is saved at step {self.done} in {self.context.folder}.") from None
        self._finish()

    def _step(self, step: int) -> Metrics:
        context, timer, roster = self.context, self.context.timer, self.context.peers.roster
        lr = learning_rate(context.config.optim, step, self.steps)
        results = []
        timer.take()  # an evaluation's time belongs to no step
        roster.take_waited()
        with timer("all"):
            for update in self.algorithm.batches(self.engine, step):
                context.progress("updating", 0, 0)
                with timer("update"):
                    result = self.engine.update(update, lr * self.engine.roles[update.role].lr_scale)
                results.append(_for_role(update.role, result))
        measured = {"loss": 0.0, "grad_norm": 0.0, "timing/update": 0.0} | _means(results) | timer.take()
        peaks, waits = zip(
            *context.peers.world.gather((context.device.peak_bytes(), roster.take_waited())), strict=True
        )
        return self.algorithm.metrics(measured) | {
            "lr": lr,
            "updates": sum("grad_norm" in result for result in results),
            "skipped_updates": self.engine.take_skipped(),
            "world_size": len(peaks),
            "memory/peak_gib": max(peaks) / 2**30,
            "timing/idle": fmean(waits),
        }

    def _evaluate_and_report(self) -> None:
        self.context.steps = self.done, self.steps
        every = self.context.config.eval.every
        is_due = self.done in (0, self.steps) or (every and self.done % every == 0)
        if self.unreported is not None:
            self._report(self.algorithm.evaluate(self.engine) if is_due else {})

    def _report(self, evaluation: Metrics) -> None:
        metrics, self.unreported = (self.unreported or {}) | evaluation, None
        for sink in self.sinks if metrics else ():
            sink.samples(self.done, self.algorithm.examples)
            sink.step(self.done, metrics, self.algorithm.example)

    def _show(self, what: str, done: int, total: int) -> None:
        for sink in self.sinks:
            sink.progress(what, done, total)

    def _save(self) -> None:
        self.checkpoints.save(self.done, self.engine, self.state, self.unreported)

    def _finish(self) -> None:
        self._save()
        export(self.context.folder / "final", self.context.peers, self.algorithm.writer(self.engine))


def _for_role(role: str, result: Metrics) -> Metrics:
    """Plain names, such as `loss`, are the actor's."""
    return {name if role == ACTOR or "/" in name else f"{role}/{name}": value for name, value in result.items()}


def _means(results: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}
