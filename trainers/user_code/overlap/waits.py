"""Hooks on the operations in which a sync client waits: sockets, sleep, and a full pool of connections."""

import asyncio
import functools
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import FrameType
from typing import Any

from greenlet import getcurrent, greenlet

from trainers.user_code.overlap.traffic import Traffic

Operation = Callable[[], Any]


class Call(greenlet):
    """One call of the user's function."""

    waited: Future[Any] | None = None  # Its latest blocking operation.

    def __init__(self, run: Operation, wait: Callable[["Call", Operation], Any], traffic: Traffic) -> None:
        """`wait` performs a blocking operation for a call."""
        super().__init__(run)
        self.traffic = traffic
        self.obstacle: str | None = None  # Why calls must take turns, if a wait has shown that.
        self._wait = wait

    def wait(self, operation: Operation) -> Any:
        return self._wait(self, operation)

    def wait_for_server(self, operation: Operation) -> Any:
        try:
            return self.wait(operation)
        except OSError:
            self.traffic.on_error()
            raise


def current_call() -> Call | None:
    current = getcurrent()
    return current if isinstance(current, Call) else None


def stack() -> list[FrameType]:
    """Return the frames of the current call. `traceback.walk_stack` would work out their line numbers too."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_importing(frames: Iterable[FrameType]) -> bool:
    """Return whether a call waits within an import, where another would find the module half made."""
    return any(frame.f_code.co_name == "<module>" for frame in frames)


def process_obstacle() -> str | None:
    """Return why the current call cannot give way, if it holds what a process has only one of."""
    seconds_to_alarm, _ = signal.getitimer(signal.ITIMER_REAL)
    if seconds_to_alarm:
        return "waits while an alarm is set"
    if asyncio._get_running_loop():
        return "runs an event loop of its own"
    return None


def install_hooks() -> None:
    """Route the waits of a `Call` through it."""
    _hook(time, "sleep", _sleep)
    _hook(threading.Event, "wait", _wait_for_event)
    _hook(threading.Condition, "wait", _wait_for_condition)
    _hook(socket, "getaddrinfo", _look_up)
    _hook(socket.socket, "connect", _connect)
    _hook(socket.socket, "send", _send)
    _hook(socket.socket, "sendall", _send)
    _hook(socket.socket, "recv", _receive)
    _hook(socket.socket, "recv_into", _receive)
    _hook(ssl.SSLSocket, "do_handshake", _shake_hands)
    _hook(ssl.SSLSocket, "send", _send)
    _hook(ssl.SSLSocket, "read", _receive)


def _hook(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Within a call, have `hook(call, operation, *arguments)` stand for the function, which `operation` performs."""
    original = getattr(owner, name)
    is_of_socket = owner in (socket.socket, ssl.SSLSocket)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        call = current_call()
        if call is None or (is_of_socket and not args[0].getblocking()):
            return original(*args, **kwargs)
        return hook(call, functools.partial(original, *args, **kwargs), *args, *kwargs.values())

    setattr(owner, name, hooked)


def _sleep(call: Call, operation: Operation, *_: Any) -> None:
    call.traffic.on_sleep()
    call.wait(operation)


def _wait_for_event(call: Call, operation: Operation, *_: Any) -> bool:
    """This is how httpx waits for a connection of its pool, which only another call can give back."""
    is_set = call.wait(operation)
    if not is_set:
        call.traffic.on_error()
    return is_set


def _wait_for_condition(call: Call, operation: Operation, *_: Any) -> bool:
    """This is how urllib3 waits for a connection, with `pool_block`. It needs its own thread, so it cannot give way."""
    call.obstacle = "waits for a queue or a semaphore"
    return call.wait(operation)


def _look_up(call: Call, operation: Operation, *_: Any) -> Any:
    call.traffic.on_lookup()
    return call.wait_for_server(operation)


def _connect(call: Call, operation: Operation, *_: Any) -> None:
    call.traffic.on_connect(has_connected=False)
    call.wait(operation)
    call.traffic.on_connect(has_connected=True)


def _shake_hands(call: Call, operation: Operation, *_: Any) -> None:
    call.wait_for_server(operation)


def _send(call: Call, operation: Operation, _socket: socket.socket, data: Any, *_: Any) -> Any:
    """Sending seldom blocks, so the call keeps the thread."""
    call.traffic.on_send(bytes(data))
    try:
        return operation()
    except OSError:
        call.traffic.on_error()
        raise


def _receive(call: Call, operation: Operation, *arguments: Any) -> Any:
    """A read returns bytes, or else how many it has put into the buffer among its arguments."""
    result = call.wait_for_server(operation)
    received = result
    if isinstance(result, int):
        buffer = next(argument for argument in arguments[1:] if not isinstance(argument, int))
        received = memoryview(buffer)[:result]
    call.traffic.on_receive(bytes(received[:16]))
    return result
