"""A run's metrics, read back from its folder."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path

from trainers.reporting.base import Metrics


def read_history(folder: Path) -> list[Metrics]:
    """Return the rows of metrics.jsonl. JSON has no NaN, so a null there stands for one."""
    path, rows = folder / "metrics.jsonl", []
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    for line in whole_lines:
        with contextlib.suppress(ValueError):  # The node went down before its disk had the line.
            rows.append({name: math.nan if value is None else value for name, value in json.loads(line).items()})
    return rows


def comparable(rows: Sequence[Metrics], measure_changes: Sequence[int]) -> list[Metrics]:
    """Return the rows since the reward, the held-out data or the way of scoring last changed."""
    last_change = max(measure_changes, default=-1)
    return [row for row in rows if row["step"] > last_change]


def as_text(value: float, form: str) -> str:
    return "NaN" if math.isnan(value) else format(value, form)
