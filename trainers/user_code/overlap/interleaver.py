"""Calls that share the main thread, and switch only where one waits for the network or sleeps, as async code does.

So nothing can come between two waits of a call, and what needs the main thread, such as a signal, works. Across a
wait, calls could still meet through whatever outlives them. That is checked at every switch. From the first change
the calls take turns, and if others were in flight by then, the rank restarts the process and makes them again.
"""

import asyncio
import contextvars
import dataclasses
import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe, connection
from typing import Any

from trainers.user_code.base import Outcome, OverlapNotice
from trainers.user_code.overlap.shared_state import SharedState, track_seeding
from trainers.user_code.overlap.side_effects import SideEffects
from trainers.user_code.overlap.waits import Call, current_call, install_hooks


def prepare() -> None:
    """Install what observes the calls. This must precede the user's imports, which may bind `time.sleep`."""
    install_hooks()
    track_seeding()


class Interleaver:
    """Runs each call in a greenlet, and each of its waits in a thread."""

    def __init__(
        self,
        rank: connection.Connection,
        answer: Callable[[Any], Outcome],
        function: Callable[..., Any],
        concurrency: int,
    ) -> None:
        """`answer` turns a request into its outcome by calling the user's `function`."""
        self._rank = rank
        self._answer = answer
        self._calls: dict[int, Call] = {}  # Those that have started and not finished.
        self._threads = ThreadPoolExecutor(concurrency)
        self._resumable, self._mark_resumable = Pipe(duplex=False)  # It carries the ids of calls whose wait is over.

        self._state = SharedState(function)
        self._side_effects = SideEffects()
        self._obstacle: str | None = None
        self._last_notice: OverlapNotice | None = None

    def serve(self) -> None:
        """Start and resume calls until the rank hangs up."""
        sys.addaudithook(self._audit)
        try:
            while True:
                ready = connection.wait([self._rank, self._resumable])
                if self._rank in ready:
                    self._start(*self._rank.recv())
                if self._resumable in ready:
                    self._resume(self._resumable.recv())
        except (EOFError, ConnectionError, SystemExit):
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # Waits that hang would hold up an orderly exit.

    def _start(self, call_id: int, request: Any) -> None:
        call = Call(functools.partial(self._answer, request), self._wait)
        call.gr_context = contextvars.copy_context()  # It holds such settings as the precision of `decimal`.
        self._calls[call_id] = call
        self._resume(call_id)

    def _resume(self, call_id: int) -> None:
        """Run a call up to its next wait, or to its end."""
        call = self._calls[call_id]
        operation_or_outcome = call.switch()
        if call.dead:
            self._finish(call_id, operation_or_outcome)
        else:
            call.waited = self._threads.submit(operation_or_outcome)
            call.waited.add_done_callback(lambda _: self._mark_resumable.send(call_id))

    def _finish(self, call_id: int, outcome: Outcome) -> None:
        has_ever_waited = self._last_notice is not None
        if has_ever_waited:
            self._check_state()
        call = self._calls.pop(call_id)
        # The function may have made a score of a refusal that only the other calls have caused.
        if call.traffic.was_refused and not self._obstacle:
            outcome = dataclasses.replace(outcome, is_transient=True)
        self._rank.send((call_id, outcome))

    def _wait(self, call: Call, operation: Callable[[], Any]) -> Any:
        """Return what a blocking operation of `call` returns. If it is safe, other calls run meanwhile."""
        if _is_importing():
            return operation()  # Another call would find the module half built.
        self._check_state()
        self._notify(OverlapNotice(self._obstacle))
        if self._obstacle:
            return operation()
        call.parent.switch(operation)
        return call.waited.result()

    def _check_state(self) -> None:
        if self._obstacle:
            return
        seconds_to_alarm, _ = signal.getitimer(signal.ITIMER_REAL)
        if seconds_to_alarm:
            self._take_turns("waits while an alarm is set")
        elif asyncio._get_running_loop():
            self._take_turns("runs an event loop of its own")
        else:
            self._take_turns(self._state.obstacle())

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before it acts, so a side effect is caught before it can reach another call."""
        if event in SideEffects.EVENTS and not self._obstacle and current_call():
            self._take_turns(self._side_effects.obstacle(event, arguments))

    def _take_turns(self, obstacle: str | None) -> None:
        """Stop interleaving for good, if there is an obstacle."""
        if obstacle and len(self._calls) > 1:
            self._notify(OverlapNotice(obstacle, needs_restart=True))
            os._exit(1)
        self._obstacle = obstacle

    def _notify(self, notice: OverlapNotice) -> None:
        if notice != self._last_notice:
            self._last_notice = notice
            self._rank.send(notice)


def _is_importing() -> bool:
    return any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(sys._getframe()))
