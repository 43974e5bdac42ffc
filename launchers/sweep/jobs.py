"""Runs a batch of a sweep's jobs, each as soon as its launcher has room."""

import contextlib
import threading
from collections.abc import Sequence

from launchers.base import Launcher, interrupted
from launchers.sweep.ranking import Result
from trainers.config.errors import RunError, brief
from trainers.config.loading.words import escaped


def run_all(planned: Sequence[tuple[Launcher, Result]]) -> None:
    kinds = dict.fromkeys(type(launcher) for launcher, _ in planned)
    turns = {
        kind: kind.sweep_scheduler([launcher for launcher, _ in planned if type(launcher) is kind]) for kind in kinds
    }
    ends: list[threading.Event] = []  # not Thread.join, which Ctrl-C can leave believing that the thread has ended
    try:
        # Queues first: a job that waits for room here must not keep them from being filled.
        for launcher, result in sorted(planned, key=lambda pair: not pair[0].has_queue):
            turns[type(launcher)](launcher, held := contextlib.ExitStack())
            launcher.prefix = f"[{result.number}] "
            launcher.say(f"Job {result.number}: {escaped(result.settings)}")
            ends.append(threading.Event())
            held.callback(ends[-1].set)
            threading.Thread(target=_run, args=[launcher, result, held], daemon=True).start()
        for end in ends:
            end.wait()
    except KeyboardInterrupt:
        interrupted.set()
        for end in ends:
            end.wait()
        raise


def _run(launcher: Launcher, result: Result, held: contextlib.ExitStack) -> None:
    with held:
        try:
            result.summary = launcher.run()
        except KeyboardInterrupt:
            result.summary = {"status": "interrupted"}
        except Exception as error:  # one job's fault, of whatever kind, must not stop the rest
            result.fail(error if isinstance(error, RunError) else RunError(brief(error)))
