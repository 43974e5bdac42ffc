"""The terminal, and what every command prints on it: notices, plans and examples."""

import logging
import re
from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from trainers.config.secrets.scrubbing import scrub
from trainers.reporting.base import Example, shorten

EXAMPLE_CHARACTERS = 400  # A longer prompt or response is shown by its two ends.

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go silent where rich would exit. The launcher is gone, and the run has yet to save."""
        self.quiet = True


console: Console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


class Notices(logging.Handler):
    """Shows what our own code logs. A message that comes again is shown once."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(scrub(record.getMessage()))
        if message in self._shown:
            return
        self._shown.add(message)
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {message}", style="yellow")
        else:
            console.print(message, style="dim")


def show_plan(plan: Mapping[str, str]) -> None:
    """Print labels and their texts in two columns."""
    width = max(map(len, plan))
    for label, text in plan.items():
        console.print(Text.assemble((f"{label:<{width}}  ", "bold"), printable(scrub(text))))
    console.print()


def show_example(title: str, example: Example) -> None:
    score = "" if example.score is None else f" (score {example.score:g})"
    console.print(f"\n{title}{score}", style="bold")
    for name, text in (("prompt", example.prompt), ("response", example.response)):
        label = f"  {name:<8}  "
        indented = printable(shorten(text, EXAMPLE_CHARACTERS)).replace("\n", "\n" + " " * len(label))
        console.print(Text.assemble((label, "dim"), indented))
    console.print()


def printable(text: str) -> str:
    """Replace control characters, with which a model or a data file could send the terminal commands."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
