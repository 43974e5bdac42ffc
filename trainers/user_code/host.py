"""A rank's calls of a user's tools, environments and agents, which all live in one process.

These have side effects, and share that process with other episodes' state. So a call that fails is never retried, and
one that hangs is interrupted where it stands. Only if that fails is the process killed. The calls that were in flight
beside the one to blame are then made again.
"""

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from trainers.config.errors import ConfigError, RunError, brief
from trainers.user_code.base import Handler, Order, Outcome, OverlapNotice
from trainers.user_code.process import Process
from trainers.user_code.running import RunningCall

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GRACE_SECONDS = 5.0  # A process that is silent for this long after a call's timeout cannot be interrupted.


@dataclass(eq=False)
class _Call:
    order: Order
    future: Future[Outcome] = field(default_factory=Future)
    sent_at: float = field(default_factory=time.monotonic)


class Host:
    """Sends orders to a `Handler` in a process of its own, and reads the outcomes in a background thread."""

    def __init__(self, key: str, build: Callable[[], Handler], start_timeout: float) -> None:
        """`build` is pickled, and called in the process. `key` names the user's code in messages."""
        self._key = key
        self._build = build
        self._start_timeout = max(start_timeout, 60)  # Importing may load a model.
        self._set_up_orders: list[Order] = []
        self._call_ids = itertools.count()
        self._lock = threading.Lock()  # It guards the calls and the process.
        self._calls: dict[int, _Call] = {}
        self._process: Process | None = None
        self._is_closed = False
        self._error: RunError | None = None  # Once it is set, all calls raise it.

        self._running = RunningCall()
        self._last_heard = 0.0
        self._last_reminded = 0.0
        threading.Thread(target=self._watch, args=(self._start_process(),), daemon=True).start()

    def submit(self, order: Order) -> Future[Outcome]:
        call = _Call(order)
        call.future.set_running_or_notify_cancel()  # It cannot be taken back.
        with self._lock:
            if self._error:
                raise self._error
            call_id = next(self._call_ids)
            self._calls[call_id] = call
            if self._process:
                self._process.send((call_id, order))
        return call.future

    def set_up(self, method: str, *arguments: Any) -> Any:
        """Make a call at the start of a run, and again after each restart. A ConfigError that it returns is raised."""
        order = Order(method, arguments, timeout=self._start_timeout, timeout_key="hw.timeout_minutes, in seconds")
        outcome = self.submit(order).result()
        if isinstance(outcome.value, ConfigError):
            raise outcome.value
        if outcome.failure:
            raise ConfigError(f"Setting up {self._key} fails: it {outcome.failure}.")
        self._set_up_orders.append(order)
        return outcome.value

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()
                self._process = None

    def _start_process(self) -> Process:
        """Start the process, and send it what it has missed."""
        self._running.set(None)
        process = Process()
        process.set_up(self._key, self._build, 0, self._start_timeout)
        with self._lock:
            if self._is_closed:
                process.kill()
                return process
            process.send(self._running.path)
            for order in self._set_up_orders:
                process.send((next(self._call_ids), order))
            for call_id, call in self._calls.items():
                process.send((call_id, call.order))
            self._process = process
        self._last_heard = time.monotonic()
        return process

    def _watch(self, process: Process) -> None:
        """Read from the process for as long as the run lasts, and replace it when it ends or hangs."""
        try:
            while True:
                outcome = self._read_until_lost(process)
                if self._is_closed:
                    return
                self._abandon(process, outcome)
                process = self._start_process()
        except Exception as error:  # The rank must not be left waiting.
            with self._lock:
                self._error = RunError(f"The process of {self._key} could not be started again ({brief(error)}).")
                for call in self._calls.values():
                    call.future.set_exception(self._error)
        finally:
            self._running.close()

    def _read_until_lost(self, process: Process) -> Outcome:
        """Handle messages until the process is of no more use, and return the outcome of the call that is to blame."""
        while True:
            try:
                message = process.receive(POLL_SECONDS)
            except (EOFError, OSError):
                return Outcome(failure="ended its process", has_ended_process=True)
            if message is not None:  # An empty one only shows that the process listens.
                self._last_heard = time.monotonic()
            if isinstance(message, OverlapNotice):
                log.info(f"{message.obstacle} If they can safely overlap, write it as `async def`.")
            elif message:
                self._complete(*message)
            hung = self._remind(process)
            if hung:
                return Outcome(failure=hung.describe_timeout(), has_timed_out=True, has_ended_process=True)

    def _remind(self, process: Process) -> Order | None:
        """Have the process look at its clocks if a call may be overdue. Return an order if it no longer listens."""
        now = time.monotonic()
        if now < self._last_reminded + POLL_SECONDS:
            return None
        self._last_reminded = now
        running_id, since = self._running.get()
        if running_id is not None:
            self._last_heard = max(self._last_heard, since)
        with self._lock:
            timed = {call_id: call for call_id, call in self._calls.items() if call.order.timeout}
        if not any(now > call.sent_at + call.order.timeout for call in timed.values()):
            return None

        longest = timed[running_id] if running_id in timed else max(timed.values(), key=lambda call: call.order.timeout)
        if now > max(self._last_heard, longest.sent_at) + longest.order.timeout + GRACE_SECONDS:
            return longest.order
        process.send_signal(signal.SIGUSR1)  # No thread there could, while a computation holds the interpreter.
        return None

    def _abandon(self, process: Process, outcome: Outcome) -> None:
        """Kill the process. The call that had its thread gets the outcome, or all do if none had it."""
        with self._lock:
            process.kill()
            self._process = None
            calls = dict(self._calls)
        running_id, _ = self._running.get()
        for call_id, call in calls.items():
            if call_id == running_id or running_id not in calls:
                self._complete(call_id, outcome)
            elif not call.order.is_repeatable:
                self._complete(call_id, Outcome(failure="lost its process", is_transient=True, has_ended_process=True))

    def _complete(self, call_id: int, outcome: Outcome) -> None:
        with self._lock:
            call = self._calls.pop(call_id, None)
        if call:
            call.future.set_result(outcome)
