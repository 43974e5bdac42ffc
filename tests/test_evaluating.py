"""The `preview` and `evaluate` commands."""

import numpy as np
import pytest

from tests.support import runs
from trainers.algorithms.rl.statistics import best_of
from trainers.commands import evaluate, preview
from trainers.config.errors import ConfigError


def test_preview_marks_the_trained_tokens_and_counts_lengths(sft, tmp_path, capsys):
    runs.call(preview, tmp_path, *sft, "preview_rows=2")
    shown = capsys.readouterr().out
    assert "<user>add 1+1?<eos><assistant>\u27e61<eos>\u27e7" in shown and "line 3" not in shown
    assert "least 12, median 16, 90% 20, 99% 21, most 21; mean 16.5" in shown


def test_preview_tries_the_reward_on_the_answers_of_a_spreadsheet(small, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("My Text,My Label\nab,c\ncd,e\n")
    (tmp_path / "my.py").write_text("def f(completions, answer):\n    return [{'c': 2}[answer[0]]]")
    words = [f"data.train={tmp_path}/rows.csv", "data.prompt_key=My Text", "data.answer_key=My Label"]
    runs.call(preview, tmp_path, *small, *words, f"reward.function={tmp_path}/my.py:f")
    shown = capsys.readouterr().out
    assert "On the answer, 'c', the reward gives 2." in shown and "raised KeyError: 'e' (at my.py:2)" in shown


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]], ids=["whole", "LoRA"])
def test_a_checkpoint_scores_what_its_run_reported(more, small, tmp_path):
    words = [*small, *more, runs.HELD_OUT, "eval.every=1", "eval.samples=4", "checkpoint.every=2"]
    words.append(runs.reward("many_digits"))
    reported = runs.metrics(runs.here(tmp_path, *words))
    for step, chosen in ((0, ["eval.checkpoint=null"]), (2, [f"eval.checkpoint={tmp_path}/checkpoints/step-2"])):
        (row,) = runs.metrics(runs.call(evaluate, tmp_path, *words, *chosen))
        assert row == {"step": 0} | {key: value for key, value in reported[step].items() if key.startswith("eval/")}
        assert row["eval/pass@1"] == pytest.approx(row["eval/avg@4"]) and row["eval/pass@4"] >= row["eval/pass@2"]
    assert reported[0]["eval/reward"] != reported[2]["eval/reward"] and runs.metrics(tmp_path) == reported
    assert runs.config(tmp_path / "evaluate")["eval"]["checkpoint"].endswith("step-2")
    with pytest.raises(ConfigError, match="would not score what it has trained"):
        runs.call(evaluate, tmp_path, *words)
    with pytest.raises(ConfigError, match=r"another model: model\.lora\.rank was"):
        runs.call(evaluate, tmp_path, *words, *chosen, "model.lora.rank=7")


def test_pass_at_k():
    # Of the six pairs among four samples, one right sample is in three, and one of two is in five.
    is_right = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [1, 1, 1, 1]], bool)
    assert best_of(2, is_right) == pytest.approx([0, 3 / 6, 5 / 6, 1])
