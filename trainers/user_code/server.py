"""The process that runs a user's code. It answers each numbered call from its rank, in any order."""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TextIO, cast

from trainers.config.errors import ConfigError
from trainers.config.secrets.scrubbing import ScrubbedStream
from trainers.run.signals import die_with_parent
from trainers.user_code.base import Handler, Outcome, Overlap


def serve(rank: Connection) -> None:
    build, concurrency = rank.recv()
    try:
        handler = build()
    except ConfigError as error:
        rank.send(error)
        return
    del build  # It holds the rows that were checked.
    rank.send(handler.traits)

    if handler.traits.overlap is Overlap.TASKS:
        _serve_tasks(rank, handler, concurrency)
    elif handler.traits.overlap is Overlap.THREADS:
        threads = ThreadPoolExecutor(concurrency)
        _relay(rank, lambda request: threads.submit(_call, handler, request))
    else:
        while True:
            number, request = rank.recv()
            rank.send((number, _call(handler, request)))


def _serve_tasks(rank: Connection, handler: Handler, concurrency: int) -> None:
    """The event loop has the main thread, where alone a user's code can set signals."""
    loop = _event_loop()
    loop.set_default_executor(ThreadPoolExecutor(concurrency))  # For `asyncio.to_thread`.

    async def call(request: Any) -> Any:
        return await handler(request)

    def submit(request: Any) -> Future[Outcome]:
        return asyncio.run_coroutine_threadsafe(_awaited(call(request)), loop)

    threading.Thread(target=_relay, args=(rank, submit), daemon=True).start()
    loop.run_forever()


def _relay(rank: Connection, submit: Callable[[Any], Future[Outcome]]) -> None:
    sending = threading.Lock()

    def answer(number: int, future: Future[Outcome]) -> None:
        try:
            with sending:
                rank.send((number, future.result()))
        except BaseException:  # Such as SystemExit. The rank finds out which call has raised it.
            os._exit(1)

    try:
        while True:
            number, request = rank.recv()
            submit(request).add_done_callback(functools.partial(answer, number))
    finally:
        os._exit(1)  # Calls that hang would hold up an orderly exit.


def _call(handler: Handler, request: Any) -> Outcome:
    try:
        value = handler(request)
    except Exception as error:  # The user's code can raise anything.
        traceback.print_exc()
        return Outcome.of_error(error)
    if inspect.isawaitable(value):
        return _event_loop().run_until_complete(_awaited(value))
    return Outcome(value)


async def _awaited(value: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await value)
    except Exception as error:  # The user's code can raise anything.
        traceback.print_exc()
        return Outcome.of_error(error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """There is one for the run, since a user's client may be bound to it."""
    return asyncio.new_event_loop()


if __name__ == "__main__":
    die_with_parent()
    sys.stderr = cast(TextIO, ScrubbedStream(sys.stderr))  # Tracebacks quote URLs and headers.
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm signals every process, and the rank has yet to save.
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
