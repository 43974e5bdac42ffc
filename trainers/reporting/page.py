"""Writes a page: one file with no script and no link, in which users' text stays text."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trainers.config.secrets import permissions
from trainers.config.secrets.scrubbing import scrub
from trainers.reporting.base import shorten
from trainers.reporting.chart import colour_at

QUOTED_CHARACTERS = 8000  # A longer prompt or response is shown by its two ends.


@dataclass(frozen=True)
class Grid:
    """A table with its title. It is left out if it has neither rows nor a note."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    is_by_run: bool = False  # Each column after the first is a run's, and has that run's colour.


def write_page(path: Path, kind: str, readable_as: Sequence[Path] = (), **content: Any) -> None:
    """Replace the file at once, so that no reader finds a half of it.

    It is never more readable than `readable_as`, nor than the file that it replaces.
    """
    page = _template().render(generator=_generator(kind), **content)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.touch()
        permissions.restrict(partial, [*readable_as, path] if path.exists() else readable_as)
        partial.write_text(page, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_page(path: Path, kind: str) -> bool:
    """Return whether `write_page` has written this file, as a page of this kind."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'<meta name="generator" content="{_generator(kind)}">'.encode() in file.read(1024)


def _generator(kind: str) -> str:
    return f"hydra-trainers {kind}"


def _quoted(text: object) -> str:
    """Return a row's or a model's text as it may be shown. A tool can put a secret into a response."""
    return shorten(scrub(str(text)), QUOTED_CHARACTERS)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True)
    environment.filters["quoted"] = _quoted
    source = Path(__file__).with_name("report.html").read_text()
    return environment.from_string(source, globals={"colour_at": colour_at})
