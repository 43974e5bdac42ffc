"""Where a mean step's time goes."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from trainers.reporting.base import Metrics
from trainers.reporting.curves import metric_names

OVERLAPPING_PREFIXES = ("timing/all", "timing/idle", "timing/reward/", "timing/tools")  # of times within others
MIN_PHASE_FRACTION = 0.005  # of a step. A shorter phase is not listed.


class Phase(NamedTuple):
    """A part of a mean step."""

    name: str
    seconds: float
    fraction: float  # of the step


def phases_of(rows: Sequence[Metrics]) -> list[Phase]:
    """Return the phases of a mean step, the longest first."""
    steps = [row for row in rows if "timing/all" in row]
    if not steps:
        return []
    step_seconds = fmean(row["timing/all"] for row in steps)
    seconds = {}
    for name in metric_names(steps):
        if name.startswith("timing/") and not name.startswith(OVERLAPPING_PREFIXES):
            seconds[name.removeprefix("timing/")] = fmean(row.get(name, 0.0) for row in steps)
    seconds["other"] = max(0.0, step_seconds - math.fsum(seconds.values()))

    phases = []
    for name, phase_seconds in seconds.items():
        if phase_seconds > MIN_PHASE_FRACTION * step_seconds:
            phases.append(Phase(name, phase_seconds, phase_seconds / step_seconds))
    return sorted(phases, key=lambda phase: phase.seconds, reverse=True)
