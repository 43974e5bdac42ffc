"""Calls that share the main thread, and switch only where one waits for the network or sleeps, as async code does.

So nothing can come between two waits of a call, and what needs the main thread, such as a signal, works. Across a
wait, calls could still meet through whatever outlives them. That is checked at every switch. From the first change
the calls take turns, and if others were in flight by then, the rank restarts the process and makes them again.
"""

import contextvars
import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import Pipe, connection
from typing import Any

from greenlet import getcurrent

from trainers.user_code.base import Handler, Outcome, OverlapNotice
from trainers.user_code.overlap.shared_state import SharedState, track_seeding
from trainers.user_code.overlap.side_effects import SideEffects
from trainers.user_code.overlap.traffic import Traffic
from trainers.user_code.overlap.waits import Call, current_call, install_hooks, is_importing, process_obstacle, stack


@functools.cache
def prepare() -> None:
    """Install what observes the calls. This must precede the user's imports, which may bind `time.sleep`."""
    install_hooks()
    track_seeding()


class _Disturbed(Exception):
    """An obstacle has been found with several calls in flight."""


class Interleaver:
    """Runs each call in a greenlet, and each of its waits in a thread."""

    def __init__(
        self,
        rank: connection.Connection,
        answer: Callable[[Any], Outcome],
        handler: Handler,
        concurrency: int,
    ) -> None:
        """`answer` turns a request into its outcome by calling `handler`."""
        self._rank = rank
        self._answer = answer
        self._handler = handler
        self._scheduler = getcurrent()
        self._calls: dict[int, Call] = {}  # Those that have started and not finished.
        self._threads = ThreadPoolExecutor(concurrency)
        self._resumable, self._mark_resumable = Pipe(duplex=False)  # It carries the ids of calls whose wait is over.

        self._state = SharedState(handler.function)
        self._side_effects = SideEffects()
        self._obstacle: str | None = None
        self._session_obstacle: str | None = None  # Calls that may share a session run on, so that they close it.
        self._last_notice: OverlapNotice | None = None
        if concurrency == 1:  # After a restart only the requests are followed, since the server may still be busy.
            self._obstacle = "has been restarted"
            self._last_notice = OverlapNotice(self._obstacle)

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
        except _Disturbed as disturbed:
            self._ask_for_restart(str(disturbed))
        except (EOFError, ConnectionError, SystemExit):
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # Waits that hang would hold up an orderly exit.

    def _start(self, call_id: int, request: Any) -> None:
        if self._session_obstacle:
            return  # It is made again after the restart.
        traffic = Traffic(self._handler.count_responses(request))
        call = Call(functools.partial(self._answer, request), self._wait, traffic)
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
        call = self._calls[call_id]
        has_ever_waited = self._last_notice is not None
        if has_ever_waited:
            self._check_state(call)
        del self._calls[call_id]
        if self._session_obstacle:
            if not self._calls:
                raise _Disturbed(self._session_obstacle)
            return
        met_error = call.traffic.met_error or outcome.failure is not None
        outcome = dataclasses.replace(outcome, met_error=met_error, met_busy_server=call.traffic.met_busy_server)
        self._rank.send((call_id, outcome))

    def _wait(self, call: Call, operation: Callable[[], Any]) -> Any:
        """Return what a blocking operation of `call` returns. If it is safe, other calls run meanwhile."""
        frames = stack()
        if is_importing(frames):
            return operation()
        self._check_state(call)
        self._take_turns(self._state.unwatched_code(frames))
        self._notify(OverlapNotice(self._obstacle))
        if self._obstacle:
            return operation()
        self._scheduler.switch(operation)
        assert call.waited
        return call.waited.result()

    def _check_state(self, call: Call) -> None:
        if self._obstacle:
            return
        self._take_turns(process_obstacle() or self._state.obstacle() or call.obstacle)
        if len(self._calls) > 1 or self._session_obstacle:
            self._session_obstacle = self._session_obstacle or call.traffic.obstacle
        else:
            self._take_turns(call.traffic.obstacle)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before it acts, so a side effect is caught before it can reach another call."""
        if event in SideEffects.EVENTS and not self._obstacle and current_call():
            self._take_turns(self._side_effects.obstacle(event, arguments))

    def _take_turns(self, obstacle: str | None) -> None:
        """Stop interleaving for good, if there is an obstacle."""
        if obstacle and (len(self._calls) > 1 or self._session_obstacle):
            self._scheduler.throw(_Disturbed(obstacle))  # So no `except` of the user's can catch it.
        self._obstacle = self._obstacle or obstacle

    def _ask_for_restart(self, obstacle: str) -> None:
        """Let the servers answer first, or the abandoned requests could disturb the calls that are made again."""
        wait([call.waited for call in self._calls.values() if call.traffic.awaits_reply and call.waited])
        self._notify(OverlapNotice(obstacle, needs_restart=True))

    def _notify(self, notice: OverlapNotice) -> None:
        if notice != self._last_notice:
            self._last_notice = notice
            self._rank.send(notice)
