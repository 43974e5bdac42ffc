"""What the user watches: the plan, a progress bar or plain lines, and the result."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from trainers.config.secrets.scrubbing import scrub
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.history import as_text

# Each metric's label and format, for those that the algorithm has.
KEY_METRICS = {
    "sampling/score": ("score", ".3f"),
    "reward/std": ("spread", ".3f"),
    "reward/zero_std_fraction": ("tied", ".0%"),
    "response_length/mean": ("length", ".1f"),
    "loss": ("loss", "z.4f"),
    "grad_norm": ("grad", ".3g"),
    "e2e_tps": ("tok/s", ",.0f"),
    "mfu": ("MFU", ".1%"),
}
EVAL_METRICS = {
    "eval/loss": ("loss", ".4f"),
    "eval/perplexity": ("perplexity", ",.1f"),
    "eval/accuracy": ("accuracy", ".1%"),
    "eval/reward": ("reward", ".3f"),
}
EXAMPLE_CHARACTERS = 400
QUIET_SECONDS = 60  # after which a log, which has no bar, is told what a step is doing


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The launcher is gone, and the run has yet to save."""
        self.quiet = True


console: Console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


class Notices(logging.Handler):
    """Shows what our own code logs. A message that comes again is shown once."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := printable(scrub(record.getMessage()))) not in self._shown:
            self._shown.add(message)
            is_warning = record.levelno >= logging.WARNING
            console.print(f"warning: {message}" if is_warning else message, style="yellow" if is_warning else "dim")


def show_plan(plan: Mapping[str, str]) -> None:
    width = max(map(len, plan))
    for label, text in plan.items():
        console.print(Text.assemble((f"{label:<{width}}  ", "bold"), printable(scrub(text))))
    console.print()


class Display(Sink):
    def __init__(
        self, folder: Path, steps: int, history: Sequence[Metrics], done: int = 0, is_held_out: bool = True
    ) -> None:
        """`history` has the rows of earlier starts that this one's scores can be compared with."""
        self._folder, self._steps = folder, steps
        self._evaluations = list(filter(None, map(_evaluation, history)))
        self._eval_label = "Held-out" if is_held_out else "Training-set"
        self._example: Example | None = None
        self._shown: Example | None = None
        self._seconds: list[float] = []
        self._start = time.monotonic()
        columns = (
            TextColumn("{task.fields[count]}", justify="right", style="progress.download"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stderr=False)
        self._task = self._bar.add_task("", total=steps, completed=done, count=f"{done}/{steps}")
        self._part = self._bar.add_task("", visible=False, count="")
        self._last_line = self._start
        if console.is_interactive:
            self._bar.start()

    def progress(self, what: str, done: int, total: int) -> None:
        count = f"{done}/{total}" if total else ""
        self._bar.update(self._part, completed=done, total=total or 1, count=count, description=what, visible=True)
        if not console.is_interactive and time.monotonic() - self._last_line > QUIET_SECONDS:
            self._last_line = time.monotonic()
            console.print(f"... {what}" + f", {done} of {total} prompts done" * bool(total))

    def length(self, steps: int) -> None:
        self._steps = steps
        self._bar.update(self._task, total=steps)

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        self._bar.update(self._part, visible=False)
        self._last_line = time.monotonic()
        if step:
            self._seconds.append(metrics["timing/all"])
            recent = self._seconds[-20:]
            left = _duration((self._steps - step) * sum(recent) / len(recent))
            line = f"{left} left  {_format(metrics, KEY_METRICS)}{_rewards(metrics, 'reward')}"
            if "loss" not in metrics:
                line += "  no update"
            self._bar.update(self._task, completed=step, count=f"{step}/{self._steps}", description=line)
            if not console.is_interactive:
                console.print(f"step {step}/{self._steps}  {recent[-1]:.1f} s  {line}")
        if evaluation := _evaluation(metrics):
            self._evaluations.append(evaluation)
            scores = _format(evaluation, EVAL_METRICS) + _rewards(metrics, "eval")
            console.print(f"{self._eval_label}, at step {step}:  {scores}")
        if example and self._example is None:
            self._shown = example
            show_example("Before training" if step == 0 else f"At step {step}", example)
        self._example = example

    def close(self, status: str) -> None:
        self._bar.update(self._part, visible=False)
        if console.is_interactive:
            self._bar.stop()
        if status != "finished":
            return
        if self._example and self._example is not self._shown:
            show_example("After training" if self._evaluations else "At the last step", self._example)
        if len(self._evaluations) > 1:
            first, last = self._evaluations[0], self._evaluations[-1]
            for key, (label, form) in EVAL_METRICS.items():
                if key in first and key in last:
                    before, after = as_text(first[key], form), as_text(last[key], form)
                    console.print(f"{self._eval_label} {label}: {before} -> {after}", style="bold")
        elapsed = _duration(time.monotonic() - self._start)
        final = self._folder / "final"
        merged = ", and merged with its base in merged/ there" * (final / "merged").exists()
        console.print(f"Finished in {elapsed}. The model is in {printable(str(final))}{merged}")


def _evaluation(metrics: Metrics) -> Metrics:
    found = {key: metrics[key] for key in EVAL_METRICS if key in metrics}
    if found.get("eval/reward") == found.get("eval/accuracy"):
        found.pop("eval/reward", None)  # a reward of 0 or 1 says the same twice
    return found


def show_example(title: str, example: Example) -> None:
    console.print(f"\n{title} (score {example.score:g})", style="bold")
    for label, text in (("prompt  ", example.prompt), ("response", example.response)):
        half = EXAMPLE_CHARACTERS // 2
        short = text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
        console.print(Text.assemble((f"  {label}  ", "dim"), printable(short).replace("\n", "\n" + " " * 12)))
    console.print()


def _format(metrics: Metrics, shown: Mapping[str, tuple[str, str]]) -> str:
    return "  ".join(f"{label} {as_text(metrics[key], form)}" for key, (label, form) in shown.items() if key in metrics)


def _rewards(metrics: Metrics, prefix: str) -> str:
    """Return the mean of each part of the reward, and the failures if there are any."""
    shown = {}
    for key in metrics:
        name = key.removeprefix(f"{prefix}/parts/")
        if name != key and "/" not in name:
            shown[key] = printable(name), ".3f"
    failures = {f"{prefix}/failures": "unscored"}
    if prefix == "reward":
        failures["tools/failures"] = "dropped"
    shown |= {key: (label, ".0f") for key, label in failures.items() if metrics.get(key)}
    return f"  {_format(metrics, shown)}" if shown else ""


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: str) -> str:
    """A model or a data file could otherwise send the terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
