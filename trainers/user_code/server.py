"""The process that runs a user's code. It answers each call from its rank, in any order."""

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
from trainers.user_code.overlap.interleaver import Interleaver


def serve(rank: Connection) -> None:
    """Build the handler that the rank sends, and answer its calls until it hangs up."""
    build, concurrency = rank.recv()
    try:
        handler = build()
    except ConfigError as error:
        rank.send(error)
        return
    del build  # It holds the rows that were checked.
    rank.send(handler.traits)

    overlap = handler.traits.overlap
    call = functools.partial(_call, handler)
    if overlap is Overlap.TASKS:
        _serve_tasks(rank, handler, concurrency)
    elif overlap is Overlap.THREADS:
        threads = ThreadPoolExecutor(concurrency)
        _relay(rank, functools.partial(threads.submit, call))
    elif overlap is Overlap.HOSTED:
        from trainers.user_code.overlap.tasks import TaskServer  # It imports numpy, which a reward may do without.

        TaskServer(rank, handler).serve()
    elif overlap is Overlap.INTERLEAVED:
        Interleaver(rank, call, handler, concurrency).serve()
    else:
        while True:
            call_id, request = rank.recv()
            rank.send((call_id, call(request)))


def _serve_tasks(rank: Connection, handler: Handler, concurrency: int) -> None:
    """Run an async handler's calls as tasks. Their loop has the main thread, since no other may set signals."""
    loop = _event_loop()
    loop.set_default_executor(ThreadPoolExecutor(concurrency))  # For `asyncio.to_thread`.

    async def call(request: Any) -> Any:
        return await handler(request)

    def submit(request: Any) -> Future[Outcome]:
        return asyncio.run_coroutine_threadsafe(_awaited(call(request)), loop)

    threading.Thread(target=_relay, args=(rank, submit), daemon=True).start()
    loop.run_forever()


def _relay(rank: Connection, submit: Callable[[Any], Future[Outcome]]) -> None:
    """Hand each request to `submit`, and send its outcome back when that is ready."""
    send_lock = threading.Lock()

    def answer(call_id: int, future: Future[Outcome]) -> None:
        try:
            with send_lock:
                rank.send((call_id, future.result()))
        except BaseException:  # Such as SystemExit. The rank finds out which call has raised it.
            os._exit(1)

    try:
        while True:
            call_id, request = rank.recv()
            submit(request).add_done_callback(functools.partial(answer, call_id))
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
    """Return the one loop of the process, since a user's client may be bound to it."""
    return asyncio.new_event_loop()


if __name__ == "__main__":
    die_with_parent()
    sys.stderr = cast(TextIO, ScrubbedStream(sys.stderr))  # Tracebacks quote URLs and headers.
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm signals every process, and the rank has yet to save.
    signal.signal(signal.SIGUSR1, lambda *_: None)  # A host's reminder may come before the server listens for it.
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
