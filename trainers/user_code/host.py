"""A rank's calls of a user's tools, environments and agents, which all live in one process.

Unlike a reward's calls, these have side effects and share that process with other episodes' state. So none is repeated,
and one that hangs is interrupted where it stands. Only if that fails is the process killed.
"""

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from trainers.config.errors import ConfigError, brief
from trainers.user_code.base import Handler, Order, Outcome, OverlapNotice, Running
from trainers.user_code.caller import MAX_TIMEOUTS_AT_START
from trainers.user_code.process import Process

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
GRACE_SECONDS = 5.0  # A process that is silent for this long after a call's timeout cannot be interrupted.


@dataclass(eq=False)
class _Call:
    order: Order
    subject: Hashable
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

        self._running: int | None = None  # The call that has the process's main thread.
        self._last_heard = time.monotonic()
        self._last_reminded = 0.0
        self._has_answered = False
        self._timed_out: set[Hashable] = set()  # The subjects, until the first answer.
        self._permanent_failure: str | None = None

        process = self._start_process()
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def submit(self, order: Order, subject: Hashable = None) -> Future[Outcome]:
        """Start a call. Those about one prompt have the same `subject`."""
        call = _Call(order, subject)
        call.future.set_running_or_notify_cancel()  # It cannot be taken back.
        with self._lock:
            if self._permanent_failure:
                call.future.set_result(Outcome(failure=self._permanent_failure))
                return call.future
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

    def _start_process(self) -> Process:
        """Start the process, and send it what it has missed."""
        process = Process()
        process.set_up(self._key, self._build, 0, self._start_timeout)
        with self._lock:
            if self._is_closed:
                process.kill()
            else:
                missed = [(next(self._call_ids), order) for order in self._set_up_orders]
                missed += [(call_id, call.order) for call_id, call in self._calls.items()]
                for message in missed:
                    process.send(message)
            self._process = process
        self._running = None
        self._last_heard = time.monotonic()
        return process

    def _watch(self, process: Process) -> None:
        """Read from the process for as long as the run lasts, and replace it when it ends or hangs."""
        while True:
            outcome = self._read_until_lost(process)
            with self._lock:
                process.kill()
                self._process = None
                # Only the call that had the thread is to blame. The others are sent to the next process.
                blamed = [self._running] if self._running in self._calls else list(self._calls)
            if self._is_closed:
                return
            for call_id in blamed:
                self._complete(call_id, outcome)
            try:
                process = self._start_process()
            except Exception as error:  # The rank must not be left waiting.
                self._give_up(f"could not be started again ({brief(error)})")
                return

    def _read_until_lost(self, process: Process) -> Outcome:
        """Handle messages until the process is of no more use, and return the outcome of the call that is to blame."""
        while True:
            try:
                message = process.receive(POLL_SECONDS)
            except (EOFError, OSError):
                return Outcome(failure="ended its process", has_ended_process=True)
            if message is not None:
                self._last_heard = time.monotonic()
                self._on_message(message)
            hung = self._remind(process)
            if hung:
                return Outcome(failure=hung.describe_timeout(), has_timed_out=True, has_ended_process=True)

    def _on_message(self, message: tuple[int, Outcome] | OverlapNotice | Running) -> None:
        if isinstance(message, Running):
            self._running = message.call_id
        elif isinstance(message, OverlapNotice):
            log.info(f"{message.obstacle} If that is safe, write it as `async def`, or call it by asyncio.to_thread.")
        else:
            self._complete(*message)

    def _remind(self, process: Process) -> Order | None:
        """Have the process look at its clocks if a call may be overdue. Return an order if it no longer listens."""
        now = time.monotonic()
        if now < self._last_reminded + POLL_SECONDS:
            return None
        self._last_reminded = now
        with self._lock:
            timed = [call for call in self._calls.values() if call.order.timeout]
        if not any(now > call.sent_at + call.order.timeout for call in timed):
            return None
        running = self._calls.get(self._running) if self._running is not None else None
        longest = running or max(timed, key=lambda call: call.order.timeout)
        if now > max(self._last_heard, longest.sent_at) + longest.order.timeout + GRACE_SECONDS:
            return longest.order
        process.send_signal(signal.SIGUSR1)  # No thread there could, while a computation holds the interpreter.
        return None

    def _complete(self, call_id: int | None, outcome: Outcome) -> None:
        with self._lock:
            call = self._calls.pop(call_id, None) if call_id is not None else None
        if call is None:
            return
        call.future.set_result(outcome)
        if call.subject is None or self._has_answered:
            return
        if not outcome.has_timed_out:
            self._has_answered = True
            return
        # Calls that hang one after another could take days, before a step shows that they all do.
        self._timed_out.add(call.subject)
        if len(self._timed_out) >= MAX_TIMEOUTS_AT_START:
            self._give_up(f"{outcome.failure} on {len(self._timed_out)} prompts in a row, and is given up on")

    def _give_up(self, failure: str) -> None:
        with self._lock:
            self._permanent_failure = failure
            calls, self._calls = self._calls, {}
        for call in calls.values():
            call.future.set_result(Outcome(failure=failure))
