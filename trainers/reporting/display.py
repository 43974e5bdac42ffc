"""What the user watches of a run: a progress bar or plain lines, the evaluations, and the result."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from rich.progress import BarColumn, Progress, TextColumn

from trainers.config.eval_metrics import STDERR, MetricName
from trainers.reporting.base import Example, Metrics, Sink
from trainers.reporting.console import console, printable, show_example
from trainers.reporting.history import format_value
from trainers.reporting.scores import with_error

# Each metric's label and format, for those that the algorithm has.
STEP_METRICS = {
    "sampling/score": ("score", ".3f"),
    "reward/std": ("spread", ".3f"),
    "reward/zero_std_fraction": ("tied", ".0%"),
    "response_length/mean": ("length", ".1f"),
    "tools/use": ("tool use", ".0%"),
    "rollout/unfinished": ("unfinished", ".0f"),
    "distill/kl": ("KL", "z.4f"),
    "preference/accuracy": ("accuracy", ".0%"),
    "preference/margin": ("margin", "z.3f"),
    "loss": ("loss", "z.4f"),
    "grad_norm": ("grad", ".3g"),
    "e2e_tps": ("tok/s", ",.0f"),
    "mfu": ("MFU", ".1%"),
}
EVAL_METRICS = {
    "eval/loss": ("loss", ".4f"),
    "eval/perplexity": ("perplexity", ",.1f"),
    "eval/accuracy": ("accuracy", ".1%"),
    "eval/margin": ("margin", "z.3f"),
    "eval/kl": ("KL", "z.4f"),
    "eval/reward": ("reward", ".3f"),
    "eval/tool_use": ("tool use", ".0%"),
}
QUIET_SECONDS = 60  # after which a log, which has no bar, is told what a step is doing
MAX_VALUES_SHOWN = 24  # of eval.by. More are left to the report.
RECENT_STEPS = 20  # from whose times the time left is estimated


class Display(Sink):
    """Shows a bar on a terminal, and a line for each step in a log."""

    def __init__(
        self,
        folder: Path,
        steps: int,
        history: Sequence[Metrics],
        done: int = 0,
        is_held_out: bool = True,
        set_names: Collection[str] = (),
    ) -> None:
        """`history` has the rows of earlier starts that this one's scores can be compared with."""
        self._folder = folder
        self._steps = steps
        self._set_names = set_names
        self._evaluations = [evaluation for evaluation in map(_eval_metrics, history) if evaluation]
        self._eval_label = "Held-out" if is_held_out else "Training-set"
        self._last_example: Example | None = None
        self._shown_example: Example | None = None
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time

        self._bar = Progress(
            TextColumn("{task.fields[count]}", justify="right", style="progress.download"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            redirect_stderr=False,
        )
        self._run_task = self._bar.add_task("", total=steps, completed=done, count=f"{done}/{steps}")
        self._step_task = self._bar.add_task("", visible=False, count="")
        if console.is_interactive:
            self._bar.start()

    def progress(self, what: str, done: int, total: int) -> None:
        count = f"{done}/{total}" if total else ""
        self._bar.update(self._step_task, completed=done, total=total or 1, count=count, description=what, visible=True)
        if not console.is_interactive and time.monotonic() - self._last_line_time > QUIET_SECONDS:
            self._last_line_time = time.monotonic()
            console.print(f"... {what}, {done} of {total} prompts done" if total else f"... {what}")

    def length(self, steps: int) -> None:
        self._steps = steps
        self._bar.update(self._run_task, total=steps)

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        self._bar.update(self._step_task, visible=False)
        self._last_line_time = time.monotonic()
        if step > 0:
            self._show_step(step, metrics)

        evaluation = _eval_metrics(metrics)
        if evaluation:
            self._evaluations.append(evaluation)
            console.print(f"{self._eval_label}, at step {step}:  {_format_evaluation(metrics)}")
            self._show_sets_and_values(metrics)

        if example and self._last_example is None:
            self._shown_example = example
            show_example("Before training" if step == 0 else f"At step {step}", example)
        self._last_example = example or self._last_example

    def close(self, status: str) -> None:
        self._bar.update(self._step_task, visible=False)
        if console.is_interactive:
            self._bar.stop()
        if status == "finished":
            self._show_result()

    def _show_step(self, step: int, metrics: Metrics) -> None:
        seconds = metrics["timing/all"]
        self._recent_seconds.append(seconds)
        seconds_left = (self._steps - step) * fmean(self._recent_seconds)
        formats = dict(STEP_METRICS)
        if metrics.get("n_samples_per_prompt") == 1:  # A response is not tied with itself.
            del formats["reward/zero_std_fraction"]
        line = f"{_format_duration(seconds_left)} left  {_format_metrics(metrics, formats)}"
        line += _format_reward_details(metrics, "reward")
        if "loss" not in metrics:
            line += "  no update"
        self._bar.update(self._run_task, completed=step, count=f"{step}/{self._steps}", description=line)
        if not console.is_interactive:
            console.print(f"step {step}/{self._steps}  {seconds:.1f} s  {line}")

    def _show_sets_and_values(self, metrics: Metrics) -> None:
        """Print a line for each of eval.sets, and for each value of eval.by unless there are too many."""
        scopes: dict[tuple[str | None, str | None], Metrics] = defaultdict(dict)
        for name, number in metrics.items():
            set_name, value, figure = MetricName.parse(name, self._set_names)
            if name.startswith("eval/") and (set_name or value is not None):
                scopes[set_name, value][f"eval/{figure}"] = number
        if sum(value is not None for _, value in scopes) > MAX_VALUES_SHOWN:
            scopes = {(set_name, value): own for (set_name, value), own in scopes.items() if value is None}
        labels = [printable(", ".join(filter(None, scope))) for scope in scopes]
        for label, own in zip(labels, scopes.values(), strict=True):
            console.print(f"  {label:<{max(map(len, labels))}}  {_format_evaluation(own)}")

    def _show_result(self) -> None:
        if self._last_example and self._last_example is not self._shown_example:
            show_example("After training" if self._evaluations else "At the last step", self._last_example)

        if len(self._evaluations) > 1:
            first = self._evaluations[0]
            last = self._evaluations[-1]
            for name, (label, spec) in EVAL_METRICS.items():
                if name in first and name in last:
                    change = f"{format_value(first[name], spec)} -> {format_value(last[name], spec)}"
                    console.print(f"{self._eval_label} {label}: {change}", style="bold")

        final = self._folder / "final"
        elapsed = _format_duration(time.monotonic() - self._start_time)
        line = f"Finished in {elapsed}."
        if final.exists():  # A callback may have stopped the run before its first step.
            line += f" The model is in {printable(str(final))}"
        if (final / "merged").exists():
            line += ", and merged with its base in merged/ there"
        console.print(line)


def _eval_metrics(metrics: Metrics) -> Metrics:
    evaluation = {name: metrics[name] for name in EVAL_METRICS if name in metrics}
    if evaluation.get("eval/reward") == evaluation.get("eval/accuracy"):
        evaluation.pop("eval/reward", None)  # A reward of 0 or 1 says the same twice.
    return evaluation


def _format_evaluation(metrics: Metrics) -> str:
    errors = {name: value for name, value in metrics.items() if name.endswith(STDERR)}
    headline = _format_metrics(_eval_metrics(metrics) | errors, EVAL_METRICS)
    return headline + _format_reward_details(metrics, "eval") + _format_sources(metrics)


def _format_metrics(metrics: Metrics, formats: Mapping[str, tuple[str, str]]) -> str:
    texts = []
    for name, (label, spec) in formats.items():
        if name in metrics:
            texts.append(f"{label} {with_error(metrics, name, spec, spec)}")
    return "  ".join(texts)


def _format_reward_details(metrics: Metrics, prefix: str) -> str:
    """Return the mean of each part of the reward, and the failures if there are any, as the end of a line."""
    formats = {}
    for name in metrics:
        part = name.removeprefix(f"{prefix}/parts/")
        is_shown_already = f"{prefix}/{part}" == "eval/accuracy" and metrics[name] == metrics.get("eval/accuracy")
        if part != name and "/" not in part and not (is_shown_already or name.endswith(STDERR)):
            formats[name] = (printable(part), ".3f")
    if metrics.get(f"{prefix}/failures"):
        formats[f"{prefix}/failures"] = ("unscored", ".0f")
    if prefix == "reward" and metrics.get("tools/failures"):
        formats["tools/failures"] = ("failed calls", ".0f")
    return f"  {_format_metrics(metrics, formats)}" if formats else ""


def _format_sources(metrics: Metrics) -> str:
    """Return the held-out loss of each source of a blend, as the end of a line."""
    formats = {}
    for name in metrics:
        if name.startswith("eval/sources/") and name.endswith("/loss"):
            formats[name] = (printable(name.removeprefix("eval/sources/").removesuffix("/loss")), ".4f")
    return f"  {_format_metrics(metrics, formats)}" if formats else ""


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours > 0 else f"{minutes}:{seconds:02}"
