"""A run's metrics, read back from its folder."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from trainers.reporting.base import Metrics


def read_history(folder: Path) -> list[Metrics]:
    """Return the rows of metrics.jsonl. JSON has no NaN, so a null there stands for one."""
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return []
    *whole_lines, _ = path.read_bytes().split(b"\n")
    rows = []
    for line in whole_lines:
        try:
            row = json.loads(line)
        except ValueError:  # The node went down before its disk had the line.
            continue
        rows.append({name: math.nan if value is None else value for name, value in row.items()})
    return rows


def comparable(rows: Sequence[Metrics], measure_changes: Sequence[int]) -> list[Metrics]:
    """Return the rows since the reward, the held-out data or the way of scoring last changed."""
    last_change = max(measure_changes, default=-1)
    return [row for row in rows if row["step"] > last_change]


def format_value(value: float, spec: str) -> str:
    """Format a metric's value. NaN is spelled the same under every spec."""
    return "NaN" if math.isnan(value) else format(value, spec)
