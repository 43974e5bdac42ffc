"""Callbacks, in this process. test_api.py has them on real ranks."""

import pytest

from tests.support import runs
from tests.support.functions import callbacks
from trainers.config.errors import ConfigError, RunError
from trainers.run.run_files import saved_steps


def events(folder):
    return runs.lines(folder / "events.jsonl")


def test_events_come_in_order_and_change_nothing(sft, tmp_path):
    words = [*sft, runs.HELD_OUT, "eval.every=2", "checkpoint.every=2"]
    run = runs.here(tmp_path / "run", *words, callbacks("Diary"))
    order = "start 0, evaluate 0, step 1, step 2, evaluate 2, save 2, step 3, evaluate 3, save 3, end 3"
    assert ", ".join(f"{one['event']} {one['step']}" for one in events(run)) == order
    told = [one["metrics"] for one in events(run) if one["step"] == 2 and "metrics" in one]
    assert told[0] | told[1] == runs.metrics(run)[2] and told[1].keys() == {"step", "eval/loss", "eval/loss_stderr"}
    assert events(run)[-2]["is_whole"] and events(run)[-2]["name"] == "step-3" and events(run)[-1]["is_exported"]
    runs.assert_same(run, runs.here(tmp_path / "plain", *words), tolerance=0)


def test_a_stop_ends_the_run_as_its_last_step_would_and_it_can_go_on(sft, tmp_path):
    words = [*sft, runs.HELD_OUT]
    run = runs.here(tmp_path / "run", *words, callbacks("StopAtTwo"))
    assert runs.summary(run)["status"] == "finished" and saved_steps(run) == [2]
    runs.assert_same(run, runs.here(tmp_path / "two", *words, "train.steps=2"), tolerance=0)
    runs.here(run, *words, "callbacks=[]")
    runs.assert_same(run, runs.here(tmp_path / "whole", *words, "eval.every=2"), tolerance=0)


def test_a_stop_before_the_first_step_exports_nothing(sft, tmp_path, capsys):
    run = runs.here(tmp_path, *sft, callbacks("StopAtOnce", "Diary"))
    assert [one["event"] for one in events(run)] == ["start", "end"] and not (run / "final").exists()
    assert "The model is in" not in capsys.readouterr().out


def test_an_error_names_the_callback_and_loses_no_step(sft, tmp_path):
    with pytest.raises(RunError, match=r"FailAtTwo\.on_step failed with AssertionError: in my callback"):
        runs.here(tmp_path / "run", *sft, callbacks("FailAtTwo"))
    assert saved_steps(tmp_path / "run") == [2]
    resumed = runs.here(tmp_path / "run", *sft, "callbacks=[]")
    runs.assert_same(resumed, runs.here(tmp_path / "whole", *sft), tolerance=0)


def test_a_change_to_the_config_is_refused_since_only_one_rank_would_follow_it(sft, tmp_path):
    with pytest.raises(RunError, match=r"LowersTheRate\.on_step has changed run\.config"):
        runs.here(tmp_path, *sft, callbacks("LowersTheRate"))
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FromTransformers", "on_step_end would never be called"),
        ("WithoutMetrics", r"other parameters than `def on_step\(self, run, metrics\)`"),
        ("WithArguments", "with no arguments"),
        ("median", "has none of these methods"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_read(name, message, sft, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *sft, f"model.path={tmp_path}/absent", callbacks(name))
