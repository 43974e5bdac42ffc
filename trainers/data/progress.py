"""Progress through an unknown number of rows: a bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0  # Work that ends sooner shows nothing.
LINE_SECONDS = 15.0
BAR_SECONDS = 0.2


@contextlib.contextmanager
def showing_progress(description: str) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of rows that were just done."""
    console = Console()
    bar = Progress(
        BarColumn(bar_width=20),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,  # A fork must not find another thread holding the console's lock.
        transient=True,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=None)
    start = time.monotonic()
    next_report = start + QUIET_SECONDS
    rows_done = 0

    def advance(rows: int) -> None:
        nonlocal rows_done, next_report
        rows_done += rows
        now = time.monotonic()
        if now < next_report:
            return
        line = f"{description}: {rows_done:,} rows, {rows_done / (now - start):,.0f} a second"
        if console.is_interactive:
            bar.start()
            bar.update(task, description=line, refresh=True)
            next_report = now + BAR_SECONDS
        else:
            log.info(line)
            next_report = now + LINE_SECONDS

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
