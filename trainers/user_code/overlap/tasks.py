"""The process behind a `Host`. Each order is a task of one event loop, which has the main thread.

A task runs in slices, from one wait to the next. Each slice has the task's own state of the global random generators,
and counts against its timeout alone. So a call's result does not depend on which others are in flight.
"""

import asyncio
import contextvars
import functools
import os
import random
import signal
import sys
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from trainers.user_code.base import Handler, Order, Outcome, OverlapNotice, Running


class _TimedOut(BaseException):
    """It is no Exception, so that a tool's own `except Exception` lets it pass."""


@dataclass(eq=False)
class _Job:
    call_id: int
    order: Order
    server: "TaskServer"
    task: asyncio.Task[None] | None = None
    started_at: float = 0.0  # On the server's clock.
    own_seconds: float = 0.0  # In its finished slices.
    generators: tuple[Any, Any] | None = field(default=None, repr=False)  # Their states, between its slices.
    has_timed_out: bool = False


_current_job: contextvars.ContextVar[_Job] = contextvars.ContextVar("job")


def restart_clock() -> None:
    """Let the current call's timeout begin now, since it has only waited for its turn so far."""
    job = _current_job.get()
    job.started_at = job.server.clock()
    job.own_seconds = 0.0


def notify(sentence: str) -> None:
    """Tell the user, through the rank, why some calls take turns."""
    _current_job.get().server.send(OverlapNotice(sentence))


class TaskServer:
    """Calls the handler's async methods, as the rank's orders name them."""

    def __init__(self, rank: Connection, handler: Handler) -> None:
        self._rank = rank
        self._handler = handler
        self._loop = asyncio.new_event_loop()
        self._jobs: set[_Job] = set()
        self._running: _Job | None = None
        self._slice_start = 0.0
        self._sliced_seconds = 0.0  # In all finished slices.

    def serve(self) -> None:
        """Answer until the rank hangs up."""
        asyncio.set_event_loop(self._loop)
        signal.signal(signal.SIGUSR1, self._on_reminder)
        self._loop.add_reader(self._rank.fileno(), self._receive)
        self._loop.run_forever()

    def clock(self) -> float:
        """Return a time that stands still while any task has the thread."""
        now = self._slice_start if self._running else time.monotonic()
        return now - self._sliced_seconds

    def send(self, message: Any) -> None:
        running, self._running = self._running, None  # A timeout must not cut a message in two.
        try:
            self._rank.send(message)
        finally:
            self._running = running

    def _receive(self) -> None:
        try:
            while self._rank.poll():
                call_id, order = self._rank.recv()
                job = _Job(call_id, order, self, started_at=self.clock())
                job.task = self._loop.create_task(self._answer(job))
                self._jobs.add(job)
        except (EOFError, ConnectionError):
            os._exit(0)  # Waits that hang would hold up an orderly exit.

    async def _answer(self, job: _Job) -> None:
        _current_job.set(job)
        order = job.order
        try:
            outcome = Outcome(await self._in_slices(job, getattr(self._handler, order.method)(*order.arguments)))
        except BaseException as error:  # A user's code can raise anything, and one that runs a model's may `exit()`.
            self._running = None
            outcome = Outcome.of_error(error)
            if job.has_timed_out:
                outcome = Outcome(failure=order.describe_timeout(), has_timed_out=True)
        self._jobs.remove(job)
        self.send((job.call_id, outcome))

    @types.coroutine
    def _in_slices(self, job: _Job, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the coroutine, and wrap each of its steps."""
        step: Any = functools.partial(coroutine.send, None)
        while True:
            try:
                awaited = self._run_slice(job, step)
            except StopIteration as returned:
                return returned.value
            try:
                step = functools.partial(coroutine.send, (yield awaited))
            except BaseException as thrown:
                step = functools.partial(coroutine.throw, thrown)

    def _run_slice(self, job: _Job, step: Any) -> Any:
        if job.order.timeout:
            self.send(Running(job.call_id))
        if job.generators:
            _set_generators(*job.generators)
        elif job.order.seed:
            _seed_generators(job.order.seed)
        self._slice_start = time.monotonic()
        try:
            self._running = job
            return step()
        finally:
            self._running = None
            seconds = time.monotonic() - self._slice_start
            job.own_seconds += seconds
            self._sliced_seconds += seconds
            if job.order.seed:
                job.generators = (random.getstate(), np.random.get_state())
            if job.order.timeout:
                self.send(Running(None))

    def _on_reminder(self, *_: Any) -> None:
        """Interrupt the running call if it is overdue, and have the loop cancel those that wait."""
        self._loop.call_soon_threadsafe(self._cancel_overdue)
        job = self._running
        if job and self._is_overdue(job, time.monotonic() - self._slice_start):
            job.has_timed_out = True
            raise _TimedOut

    def _cancel_overdue(self) -> None:
        for job in self._jobs:
            if job.task and self._is_overdue(job):
                job.has_timed_out = True
                job.task.cancel()
        # This shows that the loop is alive. A call that survives its cancelling is left for the rank to kill.
        if not any(self._is_overdue(job, -job.order.timeout) for job in self._jobs):
            self.send(Running(None))

    def _is_overdue(self, job: _Job, further_seconds: float = 0.0) -> bool:
        seconds = self.clock() - job.started_at + job.own_seconds + further_seconds
        return bool(job.order.timeout) and seconds > job.order.timeout


def _seed_generators(seed: tuple[int, ...]) -> None:
    words = np.random.SeedSequence(seed).generate_state(4)
    random.setstate(random.Random(words.tobytes()).getstate())
    np.random.seed(words)
    if "torch" in sys.modules:  # Its state is not kept between slices, where nothing of torch waits.
        sys.modules["torch"].default_generator.manual_seed(int(words[0]))


def _set_generators(python_state: Any, numpy_state: Any) -> None:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
