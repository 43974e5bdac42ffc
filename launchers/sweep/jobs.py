"""Runs a batch of a sweep's jobs, each in a thread, as soon as its launcher has room."""

import contextlib
import threading
from collections.abc import Sequence
from typing import NamedTuple

from launchers.base import Acquire, Launcher, interrupted
from launchers.sweep.ranking import Result
from trainers.config.errors import RunError, brief
from trainers.config.terminal import escaped


class PlannedJob(NamedTuple):
    """A job that has passed its checks, and the result that running it fills in."""

    launcher: Launcher
    result: Result


def run_all(planned: Sequence[PlannedJob]) -> None:
    """Run the jobs to their ends. After Ctrl-C no more are started, and those that run save and stop."""
    schedulers = _schedulers([launcher for launcher, _ in planned])
    # A job that waits for room on this machine must not keep a queue from being filled.
    queued_first = sorted(planned, key=lambda job: not job.launcher.has_queue)
    ends: list[threading.Event] = []  # Ctrl-C can leave Thread.join believing that its thread has ended.
    try:
        for launcher, result in queued_first:
            resources = contextlib.ExitStack()
            acquire = schedulers[type(launcher)]
            acquire(launcher, resources)
            launcher.prefix = f"[{result.number}] "
            launcher.say(f"Job {result.number}: {escaped(result.settings)}")
            end = threading.Event()
            ends.append(end)
            resources.callback(end.set)
            threading.Thread(target=_run, args=[launcher, result, resources], daemon=True).start()
        for end in ends:
            end.wait()
    except KeyboardInterrupt:
        interrupted.set()
        for end in ends:
            end.wait()
        raise


def _schedulers(launchers: Sequence[Launcher]) -> dict[type[Launcher], Acquire]:
    by_class: dict[type[Launcher], list[Launcher]] = {}
    for launcher in launchers:
        by_class.setdefault(type(launcher), []).append(launcher)
    return {cls: cls.sweep_scheduler(members) for cls, members in by_class.items()}


def _run(launcher: Launcher, result: Result, resources: contextlib.ExitStack) -> None:
    with resources:
        try:
            result.summary = launcher.run()
        except KeyboardInterrupt:
            result.summary = {"status": "interrupted"}
        except RunError as error:
            result.fail(error)
        except Exception as error:  # One job's fault, of whatever kind, must not stop the rest.
            result.fail(RunError(brief(error)))
