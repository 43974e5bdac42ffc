"""The one loop. It never asks which algorithm, engine or vendor it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trainers.algorithms.base import Algorithm, CannotLearn, Context
from trainers.checkpoint.export import export
from trainers.checkpoint.store import Checkpoints
from trainers.engines.base import ACTOR, Engine
from trainers.engines.schedule import learning_rate
from trainers.reporting.sink import Metrics, Sink


@dataclass(frozen=True)
class Loop:
    context: Context
    algorithm: Algorithm
    engine: Engine
    checkpoints: Checkpoints
    sinks: Sequence[Sink]
    steps: int

    def run(self) -> None:
        if self.checkpoints.step is None and (before := self.algorithm.evaluate(self.engine)):
            self._report(0, before)
        config, done = self.context.config, self.checkpoints.step or 0
        try:
            while done < self.steps:
                metrics = self._step(done + 1)
                done += 1
                try:
                    if _is_due(done, config.eval.every) or done == self.steps:
                        metrics |= self.algorithm.evaluate(self.engine)
                finally:
                    self._report(done, metrics)
                if _is_due(done, config.checkpoint.every):
                    self.checkpoints.save(done, self.engine, self.algorithm.state())
        except CannotLearn as reason:
            self._finish(done)
            raise CannotLearn(f"{reason} The run is saved at step {done} in {self.context.folder}.") from None
        self._finish(done)

    def _step(self, step: int) -> Metrics:
        context, timer = self.context, self.context.timer
        lr = learning_rate(context.config.optim, step, self.steps)
        results = []
        timer.take()  # an evaluation's time belongs to no step
        with timer("all"):
            for update in self.algorithm.batches(self.engine, step):
                with timer("update"):
                    result = self.engine.update(update, lr * self.engine.roles[update.role].lr_scale)
                results.append(_for_role(update.role, result))
        measured = {"loss": 0.0, "grad_norm": 0.0, "timing/update": 0.0} | _means(results) | timer.take()
        return self.algorithm.metrics(measured) | {
            "lr": lr,
            "updates": sum("grad_norm" in result for result in results),
            "world_size": context.peers.world.size,
            "memory/peak_gib": max(context.peers.world.gather(context.device.peak_bytes())) / 2**30,
        }

    def _report(self, step: int, metrics: Metrics) -> None:
        for sink in self.sinks:
            sink.samples(step, self.algorithm.examples)
            sink.step(step, metrics, self.algorithm.example)

    def _finish(self, step: int) -> None:
        self.checkpoints.save(step, self.engine, self.algorithm.state())
        export(self.context.folder / "final", self.context.peers, self.algorithm.writer(self.engine))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _for_role(role: str, result: Metrics) -> Metrics:
    """Plain names, such as `loss`, are the actor's."""
    return {name if role == ACTOR or "/" in name else f"{role}/{name}": value for name, value in result.items()}


def _means(results: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}
