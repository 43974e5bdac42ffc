"""The one training loop. It never asks which algorithm, engine or vendor it has."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.callbacks import Callbacks
from trainers.checkpoint.best import BestModel
from trainers.checkpoint.final import FinalModel
from trainers.checkpoint.manager import CheckpointManager, RunState
from trainers.config.errors import CannotLearn, Diverged, brief
from trainers.distributed.peers import Stop
from trainers.engines.base import Engine
from trainers.reporting.base import Metrics, Sink
from trainers.step import StepRunner

log = logging.getLogger(__name__)


@dataclass
class Loop:
    """Takes a run's steps, and between them evaluates, reports and saves. Every rank runs it."""

    context: Context
    algorithm: Algorithm
    engine: Engine
    checkpoints: CheckpointManager
    final: FinalModel
    best: BestModel | None
    callbacks: Callbacks
    sinks: Sequence[Sink]
    total_steps: int  # It shrinks if dynamic sampling uses up the epochs, or a callback stops the run.
    state: RunState = field(default_factory=RunState)

    def __post_init__(self) -> None:
        self._runner = StepRunner(self.context, self.algorithm, self.engine)
        self._skipped_steps = 0  # In so many steps of this start, every update was skipped.
        self._is_stopped_by_callback = False

    def run(self) -> None:
        """Train to the end, and export the model. If a signal asks for it, save and raise Stop."""
        self.context.progress = self._show_progress
        try:
            try:
                self._train()
            except CannotLearn as reason:
                self._save_and_raise(reason)
        except Diverged as reason:
            self._end_save_after_error(self.checkpoints.drop_untried)  # It comes first: an abort may be on its way.
            self._report(evaluation={})
            raise Diverged(f"The run has diverged. {reason} {self._last_good_checkpoint()}") from None
        except Exception:
            self._end_save_after_error(self.checkpoints.finish_save)
            raise
        if self.state.step:
            self.final.write(self.algorithm.writer(self.engine))
        if self.best:
            self.best.announce()
        self._notify("on_end")

    def _train(self) -> None:
        state = self.state
        first_step = state.step
        state.algorithm = copy.deepcopy(self.algorithm.state())
        state.arrays = self.algorithm.own_arrays()
        self._notify("on_start")
        with self._saving_if_cut_short():
            self._evaluate_and_report()

        # A callback is to find the checkpoint whole, and the run still at its step.
        has_listener = self.context.peers.run_on_main_process(lambda: self.callbacks.listens_for("on_save"))
        save = self._save if has_listener else self._save_in_background
        while state.step < self.total_steps:
            with self._saving_if_cut_short():
                self._take_step()
                self._judge_background_save()
                self._evaluate_and_report()
            self.checkpoints.finish_save(waits=False)
            if state.step < self.total_steps and self.checkpoints.is_due(state.step):
                save()

        self._finish(steps_taken=state.step - first_step)

    def _take_step(self) -> None:
        """Apply the next step's updates, and move the state past it. Its metrics wait for its evaluation."""
        state = self.state
        self.context.peers.stop_if_asked()
        metrics = self._runner.run(state.step + 1, self.total_steps)
        state.algorithm = copy.deepcopy(self.algorithm.state())
        state.arrays = self.algorithm.own_arrays()
        state.unreported = metrics
        state.step += 1
        if self._runner.gradients.has_seen_gradient and self.algorithm.has_signal:
            state.has_had_gradient = True
        if self.checkpoints.is_start_untried and self._runner.gradients.has_seen_gradient_of_each_role:
            self.checkpoints.confirm_start()
        if metrics["skipped_updates"] and not self._runner.updates_ahead:
            self._skipped_steps += 1
        self._runner.updates_ahead = 0

        self.total_steps = min(self.total_steps, self.algorithm.last_step(state.step))
        self._notify("on_step", {"step": state.step, **metrics})

    def _evaluate_and_report(self) -> None:
        """Evaluate if that is due, and give the sinks the latest step's metrics and the evaluation's as one row."""
        step = self.state.step
        self.context.steps = (step, self.total_steps)
        if self.state.unreported is None:  # The run has resumed after this step's report.
            return
        every = self.context.config.eval.every
        is_due = step in (0, self.total_steps) or (every > 0 and step % every == 0)
        evaluation = self.algorithm.evaluate(self.engine) if is_due else {}
        if is_due and self.best:
            self.best.consider(step, evaluation, lambda: self.algorithm.writer(self.engine))
        self._report(evaluation)
        if evaluation:
            self._notify("on_evaluate", {"step": step, **evaluation})

    def _finish(self, steps_taken: int) -> None:
        """Save the last step, and refuse to call a run finished that has trained nothing."""
        may_be_bad_batch = steps_taken == 1 and not self.checkpoints.is_start_untried
        if steps_taken == 0:
            self.checkpoints.amend(self.state)
        elif self._skipped_steps == steps_taken and not may_be_bad_batch:
            first_step = self.state.step - steps_taken
            raise Diverged(f"Every update since step {first_step} was skipped: {self.engine.last_skip}")
        self._save()
        if self._is_stopped_by_callback:
            log.info(f"A callback has stopped the run at step {self.state.step}.")
        elif not self.state.has_had_gradient:
            cause = self.algorithm.why_no_gradient()
            if self.engine.last_skip:
                cause = f"Updates were skipped: {self.engine.last_skip}"
            raise CannotLearn(f"No step had a gradient. {cause}")

    def _report(self, evaluation: Metrics) -> None:
        metrics = (self.state.unreported or {}) | evaluation
        self.state.unreported = None
        if not metrics:
            return
        for sink in self.sinks:
            sink.length(self.total_steps)
            sink.samples(self.state.step, self.algorithm.examples)
            sink.step(self.state.step, metrics, self.algorithm.example)

    def _show_progress(self, what: str, done: int, total: int) -> None:
        for sink in self.sinks:
            sink.progress(what, done, total)

    def _notify(self, event: str, *arguments: Any) -> None:
        """Call the first rank's callbacks. If one stops the run, all ranks make this step the last."""
        if not self.context.config.callbacks:
            return
        run = self.callbacks.run
        run.step = self.state.step
        run.total_steps = self.total_steps
        self.callbacks.notify(event, *arguments)
        self.context.peers.barrier()
        if self.context.peers.world.any(run.is_stopping) and self.state.step < self.total_steps:
            self._is_stopped_by_callback = True
            self.total_steps = self.state.step

    def _save(self) -> None:
        """Save this step, and wait until the checkpoint is whole."""
        self._judge_background_save()
        if self._is_saved():
            self.checkpoints.finish_save()
            return
        self._runner.gradients.require_sound_weights()
        self.checkpoints.save(self.state, self.engine, is_sound=True)
        self._notify("on_save", self.checkpoints.path(self.state.step))

    def _save_in_background(self) -> None:
        """Training waits only for a copy. The next step's gradient tells whether the weights were sound."""
        # In RL that gradient is a whole rollout away, and a trial is cheap beside it.
        tries_first = self.context.config.algo.needs.sampler
        if tries_first:
            self._runner.gradients.require_sound_weights()
        self._runner.gradients.start_watch()
        self.checkpoints.start_save(self.state, self.engine)
        if tries_first:
            self.checkpoints.confirm_save()

    def _judge_background_save(self) -> None:
        if self.checkpoints.awaits_verdict:
            self._runner.gradients.end_watch()
            self.checkpoints.confirm_save()

    def _is_saved(self) -> bool:
        """Return whether the newest checkpoint is of this step. The start of a run needs none."""
        return self.state.step == (self.checkpoints.step or 0)

    def _save_and_raise(self, reason: CannotLearn) -> NoReturn:
        """End a run that cannot go on learning, and keep what it has learned."""
        self._save()  # This comes first, so that a resume repeats an evaluation that has failed.
        self._report(evaluation={})
        if not self.state.step:
            raise reason
        self.final.write(self.algorithm.writer(self.engine))
        raise CannotLearn(f"{reason} The run is saved at step {self.state.step} in {self.context.folder}.") from None

    @contextlib.contextmanager
    def _saving_if_cut_short(self) -> Iterator[None]:
        """Save the last whole step if a signal or an error ends the block."""
        try:
            yield
        except Stop:
            self._save()
            raise
        except (CannotLearn, Diverged):  # `run` deals with these.
            raise
        except Exception as error:  # A user's code can raise anything.
            self._save_after(error)
            raise

    def _save_after(self, error: Exception) -> None:
        """Save what has been trained, if the engine is between two updates and every rank can take part."""
        if self._runner.is_mid_update or self._is_saved():
            return
        step = self.state.step
        updates_ahead = self._runner.updates_ahead
        try:
            if not self.context.peers.coordinator.rendezvous_after_error(f"{step}+{updates_ahead}", error):
                raise RuntimeError("some ranks do not answer")
            # A trial of the weights might meet the same error. Without one, no older checkpoint is deleted.
            if updates_ahead:
                self._save_unfinished_step()
            else:
                self.checkpoints.save(self.state, self.engine, is_sound=False)
                log.info(f"The run has failed, and is saved at step {step}.")
        except Exception as second_error:  # The first error is the one to show.
            log.warning(f"Step {step} could not be saved ({brief(second_error)}).")

    def _end_save_after_error(self, end: Callable[[], None]) -> None:
        try:
            end()
        except Exception as second_error:  # The first error is the one to show.
            log.warning(f"A checkpoint could not be finished ({brief(second_error)}).")

    def _save_unfinished_step(self) -> None:
        """The rest of the step cannot be taken later, so to go on from it is the user's choice."""
        step = self.state.step + 1
        algorithm = self.algorithm
        state = replace(
            self.state, step=step, algorithm=algorithm.state(), arrays=algorithm.own_arrays(), unreported={}
        )
        path = self.checkpoints.save_unfinished(state, self.engine)
        exact_start = f"step {self.checkpoints.step}" if self.checkpoints.step else "the start"
        log.info(
            f"The run has failed within step {step}, and is saved in {path}. Rename that to step-{step} to go on "
            f"without the step's other updates. Otherwise a resume repeats the run exactly, from {exact_start}."
        )

    def _last_good_checkpoint(self) -> str:
        if self.checkpoints.step is None:
            return "It has no checkpoint, so the next start begins anew."
        path = self.checkpoints.path(self.checkpoints.step)
        return f"The last good checkpoint is {path}, and a resume goes on from it."
