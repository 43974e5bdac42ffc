"""The process behind a `Host`. Each order is a job: a task of one event loop, with the tasks that it starts.

A job runs in slices, from one wait to the next. Each slice has the job's own state of the global random generators,
and counts against its timeout alone. So a call's result does not depend on which others are in flight.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import random
import signal
import subprocess
import sys
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from trainers.user_code.base import Handler, Order, Outcome, OverlapNotice
from trainers.user_code.running import RunningCall

MAX_THREADS = 4096  # Each wait has one, and one that never ends keeps it.


class _TimedOut(BaseException):
    """It is no Exception, so that a tool's own `except Exception` lets it pass."""


@dataclass(eq=False)
class Job:
    """One order, while it is in flight."""

    call_id: int
    order: Order
    server: "TaskServer"
    task: asyncio.Task[None] | None = None
    started_at: float = 0.0  # On the server's clock.
    own_seconds: float = 0.0  # In its finished slices.
    generators: tuple[Any, Any] | None = None  # Their states, between its slices.
    processes: list[subprocess.Popen[Any]] = field(default_factory=list)  # Those that it has started.
    has_timed_out: bool = False

    @property
    def seconds(self) -> float:
        """The time that it has taken, apart from a slice that is running, and from those of other jobs."""
        return self.server.clock() - self.started_at + self.own_seconds

    def restart_clock(self) -> None:
        self.started_at = self.server.clock()
        self.own_seconds = 0.0

    def stop_clock(self) -> None:
        self.started_at = math.inf

    def is_overdue(self, further_seconds: float = 0.0) -> bool:
        return bool(self.order.timeout) and self.seconds + further_seconds > self.order.timeout

    def time_out(self) -> None:
        """End the processes that it has started, with theirs. A model's endless loop would hold a core for good."""
        self.has_timed_out = True
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                if process.returncode is None:  # Once it has been waited for, its id may be another's.
                    child = psutil.Process(process.pid)
                    for member in [*child.children(recursive=True), child]:
                        member.kill()

    def notify(self, sentence: str) -> None:
        """Tell the user, through the rank, why some calls take turns."""
        self.server.send(OverlapNotice(sentence))


current_job: contextvars.ContextVar[Job] = contextvars.ContextVar("job")


class TaskServer:
    """Calls the handler's async methods, as the rank's orders name them."""

    def __init__(self, rank: Connection, handler: Handler) -> None:
        self._rank = rank
        self._handler = handler
        self._shown_to_rank = RunningCall(rank.recv())
        self._loop = asyncio.new_event_loop()
        self._jobs: set[Job] = set()
        self._running: Job | None = None
        self._slice_start = 0.0
        self._sliced_seconds = 0.0  # In all finished slices.

    def serve(self) -> None:
        """Answer until the rank hangs up."""
        _note_processes()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        self._loop.set_task_factory(self._make_task)
        signal.signal(signal.SIGUSR1, self._on_reminder)
        self._loop.add_reader(self._rank.fileno(), self._receive)
        self._loop.run_forever()

    def clock(self) -> float:
        """Return a time that stands still while any job has the thread."""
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
                job = Job(call_id, order, self, started_at=self.clock())
                job.task = asyncio.Task(self._answer(job), loop=self._loop)
                self._jobs.add(job)
        except (EOFError, ConnectionError):
            os._exit(0)  # Waits that hang would hold up an orderly exit.

    async def _answer(self, job: Job) -> None:
        current_job.set(job)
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

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """Return a task that counts as a part of the job that starts it."""
        job = current_job.get(None)
        if job is None:
            return asyncio.Task(coroutine, loop=loop, **options)

        async def run() -> Any:
            return await self._in_slices(job, coroutine)

        task = asyncio.Task(run(), loop=loop, **options)
        task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it starts.
        return task

    @types.coroutine
    def _in_slices(self, job: Job, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the coroutine, and wrap each of its steps."""
        step: Callable[[], Any] = functools.partial(coroutine.send, None)
        while True:
            try:
                awaited = self._run_slice(job, step)
            except StopIteration as returned:
                return returned.value
            try:
                step = functools.partial(coroutine.send, (yield awaited))
            except BaseException as thrown:
                step = functools.partial(coroutine.throw, thrown)

    def _run_slice(self, job: Job, step: Callable[[], Any]) -> Any:
        if job.generators:
            _set_generators(*job.generators)
        elif job.order.seed:
            _seed_generators(job.order.seed)
        self._shown_to_rank.set(job.call_id)
        self._slice_start = time.monotonic()
        try:
            self._running = job
            return step()
        finally:
            self._running = None
            self._shown_to_rank.set(None)
            seconds = time.monotonic() - self._slice_start
            job.own_seconds += seconds
            self._sliced_seconds += seconds
            if job.order.seed:
                job.generators = (random.getstate(), np.random.get_state())

    def _on_reminder(self, *_: Any) -> None:
        """Interrupt the running job if it is overdue, and have the loop cancel those that wait."""
        self._loop.call_soon_threadsafe(self._cancel_overdue)
        job = self._running
        if job and job in self._jobs and job.is_overdue(time.monotonic() - self._slice_start):
            self._running = None  # Another reminder must not break into this one.
            job.time_out()
            self._running = job
            raise _TimedOut

    def _cancel_overdue(self) -> None:
        for job in self._jobs:
            if job.task and job.is_overdue():
                job.time_out()
                job.task.cancel()
        # This shows that the loop is alive. A job that survives its cancelling is left for the rank to kill.
        if not any(job.is_overdue(-job.order.timeout) for job in self._jobs):
            self.send(())


def _note_processes() -> None:
    """Have each job keep the processes that it starts."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def noting(process: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        job = current_job.get(None)
        if job:
            job.processes.append(process)

    setattr(subprocess.Popen, "__init__", noting)  # noqa: B010


def _seed_generators(seed: tuple[int, ...]) -> None:
    words = np.random.SeedSequence(seed).generate_state(4)
    random.setstate(random.Random(words.tobytes()).getstate())
    np.random.seed(words)
    if "torch" in sys.modules:  # Its state is not kept between slices.
        sys.modules["torch"].default_generator.manual_seed(int(words[0]))


def _set_generators(python_state: Any, numpy_state: Any) -> None:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
