"""Sync functions as tasks. A call gives way to others only while it waits for the network or sleeps.

It does so only if it has changed nothing that outlives it, which the first call that waits must also show alone.
Otherwise it keeps the thread, and the function's calls take turns as they would under TRL.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainers.user_code.overlap import tasks
from trainers.user_code.overlap.shared_state import SharedState
from trainers.user_code.overlap.side_effects import SideEffects
from trainers.user_code.overlap.traffic import Traffic
from trainers.user_code.overlap.waits import Call, Operation, current_call, is_importing, process_obstacle, stack

NOTICE_SECONDS = 1.0  # Calls that take turns are worth a word once they have taken this long.

_threads = ThreadPoolExecutor(tasks.MAX_THREADS)


class _WatchedCall(Call):
    function: "Cooperative"
    has_waited = False
    is_abandoned = False


class Cooperative:
    """Runs the calls of one function, or of one class's methods."""

    def __init__(self, name: str, watched: Any) -> None:
        """All that `watched` can reach outlives the calls. An episode's own instance is not among that."""
        self._name = name
        self._state = SharedState(watched, watches_generators=False)  # Each task has its own.
        self._side_effects = SideEffects()
        self._obstacle: str | None = None  # Why the calls take turns, after "It ...".
        self._has_waited_alone = False
        self._seconds_in_turns = 0.0
        _install_audit_hook()

    async def run(self, function: Callable[[], Any], requests: int = 1) -> Any:
        """Return what the function does, awaited if it is async. It may make so many requests to one endpoint."""
        call = _WatchedCall(function, self._wait, Traffic(requests))
        call.function = self
        call.gr_context = contextvars.copy_context()
        try:
            operation_or_result = self._switch(call.switch)
            while not call.dead:
                # In an empty context, since a thread that this starts is none of the user's.
                call.waited = contextvars.Context().run(_threads.submit, operation_or_result)
                with contextlib.suppress(Exception):  # It is raised within the call.
                    await asyncio.wrap_future(call.waited)
                operation_or_result = self._switch(call.switch)
        finally:
            if not call.dead:  # It has timed out, and must still leave its `with` blocks.
                call.is_abandoned = True
                self._switch(call.throw)
            if call.has_waited:
                self._check(call)
                self._has_waited_alone = True
        if inspect.isawaitable(operation_or_result):
            return await operation_or_result
        return operation_or_result

    def on_side_effect(self, event: str, arguments: tuple[Any, ...]) -> None:
        self._obstacle = self._obstacle or self._side_effects.obstacle(event, arguments)

    def _switch(self, switch: Callable[[], Any]) -> Any:
        """Run a call up to its next wait. It must not see our loop, since it may start one of its own."""
        loop = asyncio.get_running_loop()
        start = time.monotonic()
        asyncio._set_running_loop(None)
        try:
            return switch()
        finally:
            asyncio._set_running_loop(loop)
            if self._obstacle:
                self._count_turn(time.monotonic() - start)

    def _wait(self, call: Call, operation: Operation) -> Any:
        assert isinstance(call, _WatchedCall) and call.parent
        call.has_waited = True
        frames = stack()
        if call.is_abandoned or is_importing(frames):
            return operation()
        self._check(call)
        self._obstacle = self._obstacle or self._state.unwatched_code(frames)
        if self._obstacle or not self._has_waited_alone:
            return operation()
        call.parent.switch(operation)
        assert call.waited
        return call.waited.result()

    def _check(self, call: Call) -> None:
        self._obstacle = self._obstacle or call.obstacle or call.traffic.obstacle
        if current_call():
            self._obstacle = self._obstacle or process_obstacle()
        self._obstacle = self._obstacle or self._state.obstacle()

    def _count_turn(self, seconds: float) -> None:
        if self._seconds_in_turns <= NOTICE_SECONDS < self._seconds_in_turns + seconds:
            tasks.current_job.get().notify(f"The calls of `{self._name}` take turns, since it {self._obstacle}.")
        self._seconds_in_turns += seconds


@functools.cache
def _install_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in SideEffects.EVENTS:
            call = current_call()
            if isinstance(call, _WatchedCall):
                call.function.on_side_effect(event, arguments)

    sys.addaudithook(audit)
