"""Progress through rows whose number is not known: a bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # What ends sooner shows nothing.
LINE_SECONDS = 15.0
BAR_SECONDS = 0.2


@contextlib.contextmanager
def showing_progress(what: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows that were just done."""
    console = Console()
    columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
    # It draws from this thread, since a fork must not find another one holding the console's lock.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stderr=False)
    task = bar.add_task("", total=None)
    start = time.monotonic()
    done, due = 0, start + QUIET_SECONDS

    def advance(rows: int) -> None:
        nonlocal done, due
        done += rows
        now = time.monotonic()
        if now < due:
            return
        line = f"{what}: {done:,} rows, {done / (now - start):,.0f} a second"
        if console.is_interactive:
            bar.start()
            bar.update(task, description=line, refresh=True)
        else:
            log.info(line)
        due = now + (BAR_SECONDS if console.is_interactive else LINE_SECONDS)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
