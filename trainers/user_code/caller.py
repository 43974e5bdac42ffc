"""A rank's calls of a user's code: many in flight, each timed out, and tried again where that can help.

A call that goes wrong among others is made again alone. So a server that takes one request at a time, or a call
that crashes the process, costs time and never another call's result.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from trainers.config.errors import brief
from trainers.user_code.base import Handler, Outcome, Overlap
from trainers.user_code.process import Process

FIRST_PAUSE = 0.25  # The seconds before a retry. Each pause is twice the one before.
LONGEST_PAUSE = 60.0
POLL_SECONDS = 0.01
# Waiting out a whole batch could take days. After this many prompts in a row have timed out, all calls fail at once.
HOPELESS_TIMEOUTS, HOPELESS_AT_FIRST = 10, 3
HOPELESS_REFUSALS = 3  # After this many calls in a row have used up their retries, the next get one each.


@dataclass(frozen=True)
class Limits:
    timeout: float  # The seconds for which calls are in flight and none is answered.
    timeout_key: str
    start_timeout: float  # Importing may load a model.
    concurrency: int = 1
    retries: int = 0
    retries_timeouts: bool = False


@dataclass(eq=False)
class _Call:
    request: Any
    subject: Hashable
    future: Future[Outcome] = field(default_factory=Future)
    # The rest is about its last try.
    outcome: Outcome = field(default_factory=Outcome)
    ended_at: float = 0.0
    has_timed_out: bool = False
    may_be_innocent: bool = False  # It was lost with the process, while others were in flight.

    def end_try(self, outcome: Outcome, has_timed_out: bool = False) -> None:
        self.outcome, self.has_timed_out = outcome, has_timed_out
        self.ended_at = time.monotonic()


class Caller:
    def __init__(self, key: str, build: Callable[[], Handler], limits: Limits) -> None:
        """`build` is pickled, and called in the process. `key` names the user's code in messages."""
        self.seconds = 0.0  # For which any call has been in flight.
        self._key, self._build, self._limits = key, build, limits
        self._waiting: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._process: Process | None = None
        self._starting = threading.Lock()
        self._closed = threading.Event()
        self._has_answered = False
        self._timed_out: set[Hashable] = set()  # The subjects since the last answer.
        self._refusals = 0  # The calls in a row that have used up their retries.
        self._hopeless: str | None = None  # The failure of all further calls.
        self._counted_until = 0.0
        self._start()
        self._capacity = 1 if self.traits.overlap is Overlap.NEVER else limits.concurrency
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: Any, subject: Hashable) -> Future[Outcome]:
        """The calls about one prompt have the same `subject`."""
        call = _Call(request, subject)
        self._waiting.put(call)
        return call.future

    def close(self) -> None:
        with self._starting:
            self._closed.set()
        self._waiting.put(None)
        if self._process:
            self._process.kill()

    def _work(self) -> None:
        for first in iter(self._waiting.get, None):
            self._counted_until = time.monotonic()
            unsettled = [first]
            try:
                self._exchange(unsettled, has_company=True)
                for call in [call for call in unsettled if not call.future.done()]:
                    self._retry(call)
            except Exception as error:  # The rank must not be left waiting.
                self._hopeless = f"could not be started again ({brief(error)})"
            for call in unsettled:
                if not call.future.done():
                    self._settle(call, Outcome(failure=self._hopeless))

    def _exchange(self, calls: list[_Call], has_company: bool) -> None:
        """Make the one call in `calls`, and with company add and make those that wait, until none is in flight."""
        if self._hopeless:
            return self._settle(calls[0], Outcome(failure=self._hopeless))
        process = self._process or self._start()
        in_flight: dict[int, _Call] = {}
        deadline = self._send(process, calls[0], in_flight)
        while in_flight:
            while has_company and len(in_flight) < self._capacity and not self._waiting.empty():
                call = self._waiting.get()
                if call is None:
                    self._waiting.put(None)
                    break
                calls.append(call)
                deadline = self._send(process, call, in_flight)
            try:
                if not process.connection.poll(POLL_SECONDS):
                    if time.monotonic() > deadline:
                        return self._lose(process, list(in_flight.values()), has_timed_out=True)
                    continue
                number, outcome = process.connection.recv()
            except (EOFError, OSError):
                return self._lose(process, list(in_flight.values()), has_timed_out=False)
            # A server or a semaphore may queue the calls, so their time starts again with each answer.
            deadline = time.monotonic() + self._limits.timeout
            call = in_flight.pop(number)
            call.end_try(outcome)
            if outcome.is_transient:
                has_company = False  # The server is given no more until the retries are over.
            else:
                self._has_answered = True
                self._refusals = 0
                self._timed_out.clear()
                self._settle(call, outcome)

    def _send(self, process: Process, call: _Call, in_flight: dict[int, _Call]) -> float:
        """Return the new deadline."""
        number = next(self._numbers)
        in_flight[number] = call
        process.send((number, call.request))
        return time.monotonic() + self._limits.timeout

    def _lose(self, process: Process, calls: list[_Call], has_timed_out: bool) -> None:
        process.kill()
        self._process = None
        limits = self._limits
        outcome = Outcome(failure="ended its process")
        if has_timed_out:
            failure = f"did not return within {limits.timeout_key}={limits.timeout:g}"
            outcome = Outcome(failure=failure, is_transient=limits.retries_timeouts)
        for call in calls:
            call.end_try(outcome, has_timed_out)
            call.may_be_innocent = len(calls) > 1

    def _retry(self, call: _Call) -> None:
        if call.may_be_innocent:
            self._exchange([call], has_company=False)
        retries = self._limits.retries
        if self._refusals >= HOPELESS_REFUSALS:
            retries = min(retries, 1)
        for retry in range(retries):
            if call.future.done() or not call.outcome.is_transient:
                break
            pause = min(max(FIRST_PAUSE * 2**retry, call.outcome.pause), LONGEST_PAUSE)
            self._closed.wait(call.ended_at + pause - time.monotonic())
            self._exchange([call], has_company=False)
        if call.future.done():
            return
        if call.outcome.is_transient:
            self._refusals += 1
        if call.has_timed_out:
            self._timed_out.add(call.subject)
        if len(self._timed_out) >= (HOPELESS_TIMEOUTS if self._has_answered else HOPELESS_AT_FIRST):
            self._hopeless = f"{call.outcome.failure} on {len(self._timed_out)} prompts in a row, and is given up on"
        self._settle(call, call.outcome)

    def _settle(self, call: _Call, outcome: Outcome) -> None:
        now = time.monotonic()
        self.seconds += now - self._counted_until
        self._counted_until = now
        call.future.set_result(outcome)

    def _start(self) -> Process:
        with self._starting:
            if self._closed.is_set():
                raise EOFError("The run is over.")
            process = self._process = Process()
        limits = self._limits
        self.traits = process.set_up(self._key, self._build, limits.concurrency, max(limits.start_timeout, 60))
        return process


def result(future: Future[Outcome], on_wait: Callable[[], None]) -> Outcome:
    """Wait for a call. `on_wait` is called often, and may raise to give up."""
    while not wait([future], timeout=0.1).done:
        on_wait()
    return future.result()
