"""The share of a run's time that goes to report.html: python -m benchmarks.live_report. See performance.md."""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import markdown, runs
from trainers.acceptance import toy
from trainers.reporting.report import Report

LONG_STEPS = 10_000


class Stopwatch:
    """A callback that times every event which the first rank's `Report` gets, with the last drawing."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds = 0.0
        self._drawings: list[float] = []
        for event in ("progress", "samples", "step", "close"):
            setattr(Report, event, self._timed(getattr(Report, event), is_last=event == "close"))

    def on_start(self, run: Any) -> None:
        self._start = time.perf_counter()  # Loading is left out, since it would make the share look smaller.
        self._page = Path(run.config.output_dir, "report.html")

    def _timed(self, method: Callable[..., None], is_last: bool) -> Callable[..., None]:
        def timed(report: Report, *arguments: Any) -> None:
            due_before = report._next_drawing
            start = time.perf_counter()
            method(report, *arguments)
            end = time.perf_counter()
            self._seconds += end - start
            if is_last or report._next_drawing != due_before:
                self._drawings.append(end - start)
            if is_last:
                figures = {"run": end - self._start, "report": self._seconds, "drawings": self._drawings}
                print("STOPWATCH", json.dumps(figures | {"bytes": self._page.stat().st_size}))

        return timed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.live_report", description=__doc__)
    parser.add_argument("--only", choices=["default", "long"])
    only = parser.parse_args().only
    print(markdown.header("Run", "Seconds", "Drawings", "Seconds for the last", "Seconds for all", "Share", "KiB"))
    if only != "long":
        print(_row("the default run, 16 steps"), flush=True)
    if only != "default":
        with tempfile.TemporaryDirectory() as folder:
            # Steps that take milliseconds leave the least time to spread the cost over.
            words = [*toy.settings(Path(folder, "toy")), f"train.steps={LONG_STEPS}", "train.batch_size=1"]
            words += ["rollout.samples=4", "optim.lr=1e-6", "eval.every=100", "eval.by=answer", "checkpoint.every=0"]
            words.append("algo.max_cut_steps=0")  # The task's responses are meant to fill their length.
            print(_row(f"GRPO on a tiny model, {LONG_STEPS:,} steps", *words))


def _row(label: str, *overrides: str) -> str:
    run = runs.train(label, *runs.HARDWARE, *overrides, "callbacks=[benchmarks.live_report:Stopwatch]")
    (line,) = re.findall(r"STOPWATCH (.*)", run.output)
    figures = json.loads(line)
    return markdown.row(
        label,
        f"{figures['run']:.0f}",
        len(figures["drawings"]),
        f"{figures['drawings'][-1]:.2f}",
        f"{figures['report']:.2f}",
        f"{figures['report'] / figures['run']:.2%}",
        round(figures["bytes"] / 1024),
    )


if __name__ == "__main__":
    main()
