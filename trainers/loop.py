"""The one loop. It never asks which algorithm, engine or vendor it has."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NoReturn

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint.export import Export
from trainers.checkpoint.manager import Checkpoints, RunState
from trainers.config.errors import CannotLearn, Diverged, brief
from trainers.distributed.peers import Stop
from trainers.engines.base import ACTOR, Engine, Update
from trainers.gradients import GradientWatch
from trainers.optim.schedule import learning_rate
from trainers.reporting.base import Metrics, Sink
from trainers.run.run_files import checkpoint_dir

log = logging.getLogger(__name__)


@dataclass
class Loop:
    context: Context
    algorithm: Algorithm
    engine: Engine
    checkpoints: Checkpoints
    export: Export
    sinks: Sequence[Sink]
    steps: int
    state: RunState = field(default_factory=RunState)

    def __post_init__(self) -> None:
        self._gradients = GradientWatch(self.engine, self.algorithm.is_learned)
        self._is_between_steps = True  # The engine holds the weights of `state.step`, and no part of the next.
        self._skipped_steps = 0  # of this start, in which every update was skipped

    def run(self) -> None:
        """Raises Stop if it is asked to, once it has saved. That comes between steps, or before a step's updates."""
        self.context.progress = self._show
        try:
            try:
                self._train()
            except CannotLearn as reason:
                self._stop(reason)
        except Diverged as reason:
            self._report({})
            raise Diverged(f"The run has diverged. {reason} {self._last_good_checkpoint()}") from None
        self.export.write(self.algorithm.writer(self.engine))

    def _train(self) -> None:
        state, first_step = self.state, self.state.step
        state.algorithm = copy.deepcopy(self.algorithm.state())
        self._saving_if_cut_short(self._evaluate_and_report)
        while state.step < self.steps:
            self._saving_if_cut_short(self._advance)
            if state.step < self.steps and self.checkpoints.is_due(state.step):
                self._save()
        if state.step == first_step:
            self.checkpoints.amend(state)
        elif self._skipped_steps == state.step - first_step > 1:  # One alone may have been a bad batch.
            raise Diverged(f"Every update since step {first_step} was skipped: {self.engine.last_skip}")
        self._save()
        if not state.has_had_gradient:
            cause = self.engine.last_skip and f"Updates were skipped: {self.engine.last_skip}"
            raise CannotLearn(f"No step had a gradient. {cause or self.algorithm.why_no_gradient()}")

    def _stop(self, reason: CannotLearn) -> NoReturn:
        self._save()  # First, so that a resume makes an evaluation that has failed.
        self._report({})
        if not self.state.step:
            raise reason
        self.export.write(self.algorithm.writer(self.engine))
        raise CannotLearn(f"{reason} The run is saved at step {self.state.step} in {self.context.folder}.") from None

    def _advance(self) -> None:
        """Take the next step, and then evaluate and report it."""
        state = self.state
        self.context.peers.stop_if_asked()
        state.unreported = self._step(state.step + 1)
        state.algorithm = copy.deepcopy(self.algorithm.state())
        state.step += 1
        state.has_had_gradient |= self._gradients.has_seen_gradient and self.algorithm.has_signal
        self._skipped_steps += self._is_between_steps and state.unreported["skipped_updates"] > 0
        self._is_between_steps = True
        self.steps = min(self.steps, self.algorithm.last_step(state.step))
        self._evaluate_and_report()

    def _step(self, step: int) -> Metrics:
        context, timer, coordinator = self.context, self.context.timer, self.context.peers.coordinator
        lr = learning_rate(context.config.optim, step, self.steps)
        timer.take()  # an evaluation's time belongs to no step
        coordinator.pop_wait_seconds()
        with timer("all"):
            results = [self._update(update, lr) for update in self.algorithm.batches(self.engine, step)]
        # A step that made no update has no loss. NaN stands in for it, and what is worked out from that is left out.
        measured = {"loss": math.nan, "grad_norm": math.nan, "timing/update": 0.0} | _means(results) | timer.take()
        gathered = context.peers.world.all_gather_object((context.device.peak_bytes(), coordinator.pop_wait_seconds()))
        peaks, waits = zip(*gathered, strict=True)
        metrics = self.algorithm.metrics(measured)
        if math.isnan(measured["grad_norm"]):
            metrics = {name: value for name, value in metrics.items() if not math.isnan(value)}
        return metrics | {
            "lr": lr,
            "updates": sum("grad_norm" in result for result in results),
            "skipped_updates": self.engine.take_skipped(),
            "world_size": len(peaks),
            "memory/peak_gib": max(peaks) / 2**30,
            "timing/idle": fmean(waits),
        }

    def _update(self, update: Update, lr: float) -> Metrics:
        self.context.progress("updating", 0, 0)
        if self._is_between_steps:
            self.context.peers.barrier()  # A rank that has failed to make its batch can still call the others away.
        try:
            with self.context.timer("update"):
                result = self.engine.update(update, lr * self.engine.roles[update.role].lr_scale)
        except Exception:
            self._is_between_steps &= not self.engine.may_have_stepped
            raise
        self._is_between_steps &= not result
        self._gradients.note(update, result)
        return _for_role(update.role, result)

    def _evaluate_and_report(self) -> None:
        step, every = self.state.step, self.context.config.eval.every
        self.context.steps = step, self.steps
        if self.state.unreported is None:
            return
        is_due = step in (0, self.steps) or (every and step % every == 0)
        self._report(self.algorithm.evaluate(self.engine) if is_due else {})

    def _report(self, evaluation: Metrics) -> None:
        metrics = (self.state.unreported or {}) | evaluation
        self.state.unreported = None
        for sink in self.sinks if metrics else ():
            sink.length(self.steps)
            sink.samples(self.state.step, self.algorithm.examples)
            sink.step(self.state.step, metrics, self.algorithm.example)

    def _show(self, what: str, done: int, total: int) -> None:
        for sink in self.sinks:
            sink.progress(what, done, total)

    def _save(self) -> None:
        if self.state.step == (self.checkpoints.step or 0):
            return
        self._gradients.require_sound_weights()
        self.checkpoints.save(self.state, self.engine)
        self.checkpoints.prune()

    def _saving_if_cut_short(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Stop:
            self._save()
            raise
        except (CannotLearn, Diverged):
            raise
        except Exception as error:  # A user's code can raise anything.
            self._save_after(error)
            raise

    def _save_after(self, error: Exception) -> None:
        """Save the last whole step, if the engine still holds it and every rank can take part."""
        step = self.state.step
        if not self._is_between_steps or step == (self.checkpoints.step or 0):
            return
        try:
            if not self.context.peers.coordinator.rendezvous_after_error(step, error):
                raise RuntimeError("some ranks do not answer")
            # A trial of the weights might meet the same error. Without one, no older checkpoint is deleted.
            self.checkpoints.save(self.state, self.engine)
            log.info(f"The run has failed, and is saved at step {step}.")
        except Exception as second:  # The first error is the one to show.
            log.warning(f"Step {step} could not be saved ({brief(second)}).")

    def _last_good_checkpoint(self) -> str:
        if self.checkpoints.step is None:
            return "It has no checkpoint, so the next start begins anew."
        path = checkpoint_dir(self.context.folder, self.checkpoints.step)
        return f"The last good checkpoint is {path}, and a resume goes on from it."


def _for_role(role: str, result: Metrics) -> Metrics:
    """Plain names, such as `loss`, are the actor's."""
    return {name if role == ACTOR or "/" in name else f"{role}/{name}": value for name, value in result.items()}


def _means(results: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for result in results for name in result)
    return {name: fmean(result[name] for result in results if name in result) for name in names}
