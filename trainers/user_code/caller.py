"""A rank's calls of a user's code: many in flight, each timed out, and retried where that can help.

A call that goes wrong among others is made again alone. So a server that takes one request at a time, or a call
that crashes the process, costs time and never another call's result.
"""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from trainers.config.errors import brief
from trainers.user_code.base import Handler, Outcome, Overlap, OverlapNotice
from trainers.user_code.process import Process

log = logging.getLogger(__name__)

FIRST_PAUSE = 0.25  # The seconds before a retry. Each pause is twice the one before.
LONGEST_PAUSE = 60.0
RECOVERY_SECONDS = 60.0  # For this long, a server may be busy from calls that overlapped, as under a limit per minute.
POLL_SECONDS = 0.01
# Waiting out a whole batch could take days. After this many prompts in a row have timed out, all calls fail at once.
MAX_TIMEOUTS = 10
MAX_TIMEOUTS_AT_START = 3
MAX_REFUSALS = 3  # After this many calls in a row have used up their retries, the next get one each.


@dataclass(frozen=True)
class Limits:
    """How long and how often a user's code is waited for."""

    timeout: float  # The seconds for which calls may be in flight with none answered.
    timeout_key: str  # The key that sets it, for messages.
    start_timeout: float  # Importing may load a model.
    concurrency: int = 1
    retries: int = 0
    retries_timeouts: bool = False


@dataclass(eq=False)
class _Call:
    """A request, and what became of its latest attempt."""

    request: Any
    subject: Hashable
    future: Future[Outcome] = field(default_factory=Future)
    outcome: Outcome = field(default_factory=Outcome)
    started_at: float = 0.0
    ended_at: float = 0.0
    has_timed_out: bool = False
    may_be_disturbed: bool = False  # Other calls may be to blame, so it is repeated without counting as a retry.

    def end_attempt(self, outcome: Outcome, has_timed_out: bool = False, may_be_disturbed: bool = False) -> None:
        self.outcome = outcome
        self.ended_at = time.monotonic()
        self.has_timed_out = has_timed_out
        self.may_be_disturbed = may_be_disturbed


class Caller:
    """Sends requests to a `Handler` in a process of its own, from a background thread."""

    def __init__(self, key: str, build: Callable[[], Handler], limits: Limits) -> None:
        """`build` is pickled, and called in the process. `key` names the user's code in messages."""
        self.seconds = 0.0  # For which any call has been in flight.
        self._counted_until = 0.0
        self._key = key
        self._build = build
        self._limits = limits
        self._concurrency = limits.concurrency  # It drops to 1 for good if calls must take turns.
        self._max_in_flight = 1  # For the present process.

        self._waiting: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()  # None ends the thread.
        self._call_ids = itertools.count()
        self._process: Process | None = None
        self._start_lock = threading.Lock()
        self._closed = threading.Event()

        self._recovered_at = 0.0  # Until then, the overlap may be why a server is busy.
        self._has_answered = False
        self._timed_out: set[Hashable] = set()  # The subjects since the last answer.
        self._refusals = 0  # The calls in a row that have used up their retries.
        self._permanent_failure: str | None = None  # Once it is set, all further calls fail with it.

        self._start_process()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, request: Any, subject: Hashable) -> Future[Outcome]:
        """Queue a call. Those about one prompt have the same `subject`."""
        call = _Call(request, subject)
        self._waiting.put(call)
        return call.future

    def close(self) -> None:
        with self._start_lock:
            self._closed.set()
        self._waiting.put(None)
        if self._process:
            self._process.kill()

    def _work(self) -> None:
        """Make the waiting calls together, and then retry those that went wrong, one at a time."""
        for first in iter(self._waiting.get, None):
            self._counted_until = time.monotonic()
            calls = [first]
            try:
                self._attempt(calls, adds_waiting=True)
                for call in calls:
                    if not call.future.done():
                        self._retry(call)
            except Exception as error:  # The rank must not be left waiting.
                self._permanent_failure = f"could not be started again ({brief(error)})"
            for call in calls:
                if not call.future.done():
                    self._complete(call, Outcome(failure=self._permanent_failure))

    def _attempt(self, calls: list[_Call], adds_waiting: bool = False) -> None:
        """Make the one call in `calls`, and return when none is in flight.

        With `adds_waiting`, calls from the queue join it as there is room, and are appended to `calls`.
        """
        if self._permanent_failure:
            self._complete(calls[0], Outcome(failure=self._permanent_failure))
            return
        process = self._process or self._start_process()
        in_flight = {self._send(process, calls[0]): calls[0]}
        last_activity = time.monotonic()  # A server may queue the calls, so each answer restarts the timeout.
        while in_flight:
            while adds_waiting and len(in_flight) < self._max_in_flight:
                call = self._next_waiting()
                if call is None:
                    break
                calls.append(call)
                in_flight[self._send(process, call)] = call
                last_activity = time.monotonic()

            try:
                message = process.receive(POLL_SECONDS)
            except (EOFError, OSError):
                self._abandon_process(process, list(in_flight.values()))
                return
            if message is None:
                if time.monotonic() - last_activity > self._limits.timeout:
                    self._abandon_process(process, list(in_flight.values()), has_timed_out=True)
                    return
            elif isinstance(message, OverlapNotice):
                self._set_overlap(message.obstacle)
                if message.needs_restart:
                    self._abandon_process(process, list(in_flight.values()))
                    return
            else:
                call_id, outcome = message
                last_activity = time.monotonic()
                self._on_answer(in_flight.pop(call_id), outcome, had_company=len(calls) > 1)
                if outcome.is_transient or outcome.met_busy_server:
                    adds_waiting = False  # The server is given no more until the retries are over.

    def _next_waiting(self) -> _Call | None:
        if self._waiting.empty():
            return None
        call = self._waiting.get()
        if call is None:
            self._waiting.put(None)  # It is meant for `_work`.
        return call

    def _send(self, process: Process, call: _Call) -> int:
        call_id = next(self._call_ids)
        call.started_at = time.monotonic()
        process.send((call_id, call.request))
        return call_id

    def _on_answer(self, call: _Call, outcome: Outcome, had_company: bool) -> None:
        if had_company:
            self._recovered_at = time.monotonic() + RECOVERY_SECONDS
        # What a function makes of an error stands only if the overlap cannot have caused that error.
        may_be_disturbed = outcome.met_error and had_company
        if outcome.met_busy_server and call.started_at < self._recovered_at:
            may_be_disturbed = True
        elif outcome.met_busy_server and call.may_be_disturbed and self._max_in_flight > 1:
            self._set_overlap("finds its server busy even for a single call")  # Or every batch would wait so long.
        if outcome.is_transient or may_be_disturbed:
            call.end_attempt(outcome, may_be_disturbed=may_be_disturbed)
            return
        self._has_answered = True
        self._refusals = 0
        self._timed_out.clear()
        self._complete(call, outcome)

    def _set_overlap(self, obstacle: str | None) -> None:
        """Let the calls overlap, or with an obstacle make them take turns for the rest of the run."""
        if obstacle:
            self._concurrency = 1
            log.info(
                f"The calls of {self._key} take turns, since it {obstacle}. If they can safely run in threads, "
                f"set {self._key.removesuffix('function')}thread_safe=true."
            )
        self._max_in_flight = self._concurrency

    def _abandon_process(self, process: Process, calls: list[_Call], has_timed_out: bool = False) -> None:
        """Kill the process, and end the attempts of the calls that were in flight there."""
        process.kill()
        self._process = None
        were_several = len(calls) > 1
        if were_several:
            self._recovered_at = time.monotonic() + RECOVERY_SECONDS
        outcome = Outcome(failure="ended its process")
        if has_timed_out:
            failure = f"did not return within {self._limits.timeout_key}={self._limits.timeout:g}"
            outcome = Outcome(failure=failure, is_transient=self._limits.retries_timeouts)
            if were_several and self.traits.overlap is Overlap.INTERLEAVED:
                self._set_overlap("has hung with several calls in flight")  # They may wait for each other's locks.
        for call in calls:
            call.end_attempt(outcome, has_timed_out=has_timed_out, may_be_disturbed=were_several)

    def _retry(self, call: _Call) -> None:
        """Make a call again, alone, until it is answered or has used up its retries."""
        pause = FIRST_PAUSE
        while call.may_be_disturbed and not call.future.done():
            if call.outcome.met_busy_server:
                due = call.ended_at + max(pause, call.outcome.retry_after)
                self._closed.wait(min(due, self._recovered_at) - time.monotonic())
                pause *= 2
            self._attempt([call])
        retries = self._limits.retries
        if self._refusals >= MAX_REFUSALS:
            retries = min(retries, 1)
        for retry in range(retries):
            if call.future.done() or not call.outcome.is_transient:
                break
            due = call.ended_at + retry_pause(retry, call.outcome)  # Other calls' retries count towards the pause.
            self._closed.wait(due - time.monotonic())
            self._attempt([call])
        if not call.future.done():
            self._give_up(call)

    def _give_up(self, call: _Call) -> None:
        """Let the call's latest outcome stand, and give up on all calls if too many have timed out."""
        if call.outcome.is_transient:
            self._refusals += 1
        if call.has_timed_out:
            self._timed_out.add(call.subject)
        count = len(self._timed_out)
        if count >= (MAX_TIMEOUTS if self._has_answered else MAX_TIMEOUTS_AT_START):
            self._permanent_failure = f"{call.outcome.failure} on {count} prompts in a row, and is given up on"
        self._complete(call, call.outcome)

    def _complete(self, call: _Call, outcome: Outcome) -> None:
        now = time.monotonic()
        self.seconds += now - self._counted_until
        self._counted_until = now
        call.future.set_result(outcome)

    def _start_process(self) -> Process:
        with self._start_lock:
            if self._closed.is_set():
                raise EOFError("The run is over.")
            process = Process()
            self._process = process
        timeout = max(self._limits.start_timeout, 60)
        self.traits = process.set_up(self._key, self._build, self._concurrency, timeout)
        overlaps_at_once = self.traits.overlap in (Overlap.TASKS, Overlap.THREADS)
        self._max_in_flight = self._concurrency if overlaps_at_once else 1
        return process


def retry_pause(retry: int, outcome: Outcome) -> float:
    """Return the seconds before a retry. The first has the number 0."""
    return min(max(FIRST_PAUSE * 2**retry, outcome.retry_after), LONGEST_PAUSE)


def wait_for(future: Future[Outcome], on_wait: Callable[[], None]) -> Outcome:
    """Return a call's outcome. Until then `on_wait` is called often, and may raise to give up."""
    while not wait([future], timeout=0.1).done:
        on_wait()
    return future.result()
