"""What the `preview` command shows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.text import Text

from trainers.reporting.console import console, printable, show_plan

OPEN, CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"


@dataclass(frozen=True)
class Preview:
    rows: list[tuple[str, np.ndarray, np.ndarray]]  # where each is from, its ids, and which are trained on
    lengths: dict[str, np.ndarray]  # of all rows, by what is counted
    remarks: Sequence[str] = ()  # under each row

    def show(self, tokenizer: Any) -> None:
        for index, (origin, ids, is_trained) in enumerate(self.rows):
            trained = "" if self.remarks else f", {is_trained.sum()} trained"
            console.print(f"{printable(origin)}: {len(ids)} tokens{trained}", style="bold")
            text = Text()
            for is_marked, run in itertools.groupby(zip(ids.tolist(), is_trained, strict=True), lambda pair: pair[1]):
                words = printable(tokenizer.decode([token for token, _ in run]))
                text.append(f"{OPEN}{words}{CLOSE}" if is_marked else words, "green" if is_marked else None)
            if self.remarks and self.remarks[index]:
                text.append(f"\n{printable(self.remarks[index])}", "cyan")
            console.print(text, end="\n\n")
        if any(is_trained.any() for _, _, is_trained in self.rows):
            console.print(f"The loss is on what stands in {OPEN} {CLOSE}.\n", style="dim")
        if self.lengths:
            show_plan({name: _spread(values) for name, values in self.lengths.items()})


def _spread(values: np.ndarray) -> str:
    marks = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
    found = ", ".join(f"{name} {np.percentile(values, mark, method='nearest'):,}" for name, mark in marks.items())
    return f"{found}; mean {values.mean():,.1f}"
