import io
import re

import pytest
import yaml
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import runs, tiny
from trainers.reporting import console, display
from trainers.reporting.base import Example
from trainers.reporting.chart import Chart, Line

NAMES = """
    step loss grad_norm lr tokens timing/all timing/update update_tps world_size global_batch_size memory/peak_gib
    reward/mean reward/min reward/max response_length/mean response_length/min response_length/max
    prompt_length/mean prompt_length/min prompt_length/max n_samples_per_prompt actor/pg_loss actor/pg_clipfrac
    actor/ppo_kl actor/kl_loss actor/entropy timing/rollout timing/reward timing/old_log_p timing/reference_model
    timing/idle rollout/logprob_gap rollout/truncated_fraction sampling/rounds sampling/kept_fraction reward/failures
    e2e_tps rollout_tps vllm_tps
"""


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("run"), *small, "logger=[tensorboard]")


def test_every_step_has_the_published_metrics(folder):
    for step, (row, samples) in enumerate(zip(runs.metrics(folder), runs.rollouts(folder), strict=True), 1):
        assert row.keys() >= set(NAMES.split()) and row["step"] == step
        tokens = sum(len(s["prompt_ids"]) + len(s["response_ids"]) for s in samples)
        assert (row["response_length/mean"] + row["prompt_length/mean"]) * 3 * 4 == pytest.approx(tokens)
        assert row["e2e_tps"] == pytest.approx(tokens / row["timing/all"])
        assert row["vllm_tps"] == row["rollout_tps"] == pytest.approx(tokens / row["timing/rollout"])
        assert row["reward/max"] == max(s["reward"] for s in samples)


def test_tensorboard_has_what_the_jsonl_has(folder):
    events = EventAccumulator(str(folder / "tb")).Reload().Scalars("loss")
    assert {e.step: e.value for e in events} == pytest.approx(
        {row["step"]: row["loss"] for row in runs.metrics(folder)}
    )


def test_the_folder_says_what_ran(folder):
    assert yaml.safe_load((folder / "config.yaml").read_text())["algo"]["overlong_buffer"] == 2
    summary = runs.summary(folder)
    assert (summary["status"], summary["steps"]) == ("finished", 3) and summary["versions"]["torch"]


def test_a_terminal_gets_a_bar_and_no_commands_from_a_response(tmp_path, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=120, markup=False, _environ={})
    monkeypatch.setattr(console, "console", terminal)
    monkeypatch.setattr(display, "console", terminal)
    sink = display.Display(tmp_path, 4, [])
    sink.step(1, {"timing/all": 30.0, "loss": 0.5}, Example("[bold]q", "\x1b]0;title\x07", 1.0))
    sink.close("finished")
    assert "1/4" in screen.getvalue() and "1:30 left" in screen.getvalue() and "step 1/4" not in screen.getvalue()
    assert "[bold]q" in screen.getvalue() and "\x1b]0" not in screen.getvalue()


def test_a_long_step_shows_how_far_it_is(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(display, "QUIET_SECONDS", 0)
    runs.here(tmp_path, *small, "algo=grpo", "train.steps=1", "rollout.max_sequences=4")
    shown = list(dict.fromkeys(re.findall(r"^\.\.\. (.*)", capsys.readouterr().out, re.MULTILINE)))
    assert shown == [*(f"sampling, {done} of 3 prompts done" for done in range(4)), "updating"]


def test_the_report_stands_alone_and_shows_text_as_text(small, tmp_path):
    attack = "</td><script>alert(1)</script><img src=x>"
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": attack, "n": 1}])
    page = (runs.here(tmp_path / "run", *small, f"data.train={rows}") / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and not re.search(r"<(script|img|link)|https?://", page)
    assert all(text in page for text in ("Responses at step 1", "Responses at step 3", "<th>rollout<", ">grad_norm<"))


def test_a_chart_has_round_marks_and_puts_points_on_them():
    chart = Chart.of("loss", [Line([(1, 0.93), (10, 0.4)])])
    assert [label for _, label in chart.y_ticks] == ["0.4", "0.6", "0.8", "1"]
    assert chart.strokes[0].points[1] == (chart.x_ticks[-1][0], chart.y_ticks[0][0]) and chart.x_ticks[-1][1] == "10"
