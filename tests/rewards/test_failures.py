"""No failure makes a figure look better, and many stop the run."""

import dataclasses

import numpy as np
import pytest

from tests.support import runs
from trainers.algorithms.rl import statistics
from trainers.algorithms.rl.failures import check_failures
from trainers.algorithms.rl.group import Group
from trainers.algorithms.rl.statistics import ScoreRange
from trainers.commands import evaluate
from trainers.config.errors import CannotLearn
from trainers.data.row import Row
from trainers.data.tokenized.prompts import Prompt
from trainers.distributed.peers import Peers
from trainers.rewards.base import Grade

FAILED, GOOD = Grade(failure="raised ValueError"), Grade(1.0)
REWARDS = """
def fussy(solution_str):
    return -2.0 - len(solution_str) % 2 if len(solution_str) > 4 else float("oops")

def rare(completions, n):
    return [float(place) if n[0] not in (1, 7) else 1 / 0 for place in range(len(completions))]
"""


def groups_of(rows):
    prompt = Prompt("q", np.zeros(1), Row({}, "row 1"))
    return [Group(0, prompt, [], list(grades)) for grades in rows]


def figures(rows, seen=None):
    groups = groups_of(rows)
    seen = (seen or ScoreRange()).including(groups)
    means = statistics.held_out_means(groups, seen, statistics.verdicts(groups, seen.is_binary, pass_score=None))
    found = {f"eval/{name}": mean.estimate(np.arange(len(groups)))[0] for name, mean in means.items()}
    found |= statistics.score_metrics(groups, seen, [])
    return {name: value for name, value in found.items() if name.startswith(("eval/", "sampling/", "reward/parts"))}


@pytest.mark.parametrize("values", [(0, 1), (0, 0.3, 7), (1, 2.2), (-1, 1), (-9, -4, -0.5)], ids=str)
def test_no_failure_raises_a_figure(values):
    random = np.random.default_rng(0)

    def grade():
        names = [name for name in ("style", "judge", "judge/tone") if random.random() < 0.8]
        return Grade(float(random.choice(values)), parts={name: float(random.choice(values)) for name in names})

    def spoiled(one):
        others = {name: value for name, value in one.parts.items() if name == "style"}
        in_part = Grade(failure="raised", parts=others, failed_parts=("judge",))
        kinds = [FAILED, in_part, Grade(failure="hung", is_dropped=True), Grade(parts=one.parts)]
        return kinds[random.integers(len(kinds))]

    # Only a reward that has been below 0 before can be known to go there.
    lowest = Grade(min(values), parts=dict.fromkeys(("style", "judge", "judge/tone"), min(values)))
    earlier = ScoreRange().including(groups_of([[lowest]])) if min(values) < 0 else ScoreRange()
    for _ in range(100):
        rows, share = [[grade() for _ in range(4)] for _ in range(3)], random.random()
        before = figures(rows, earlier)
        after = figures([[spoiled(one) if random.random() < share else one for one in row] for row in rows], earlier)
        for name in before.keys() & after.keys() - {"eval/failures"}:
            assert after[name] <= before[name] + 1e-12, name


def test_a_failure_counts_as_zero_or_the_lowest_score_and_as_wrong():
    found = figures([[GOOD, FAILED], [Grade(), Grade(0.0)]])
    assert (found["eval/reward"], found["eval/accuracy"], found["eval/pass@2"]) == (0.25, 0.25, 0.5)
    in_part = Grade(failure="raised", parts={"a": 3.0}, failed_parts=("b",))
    found = figures([[Grade(-1.0, parts={"a": 1.0, "b": -2.0, "c": 5.0}), Grade(-4.0, parts={"b": 1.0}), in_part]])
    assert [found[f"eval/{name}"] for name in ("reward", "parts/a", "parts/b", "parts/c")] == [-3, 2, -1, 5]


def test_there_is_an_accuracy_only_where_the_reward_says_what_is_right():
    assert "eval/accuracy" not in figures([[GOOD], [Grade(2.2)]])
    assert "eval/accuracy" not in figures([[GOOD]], ScoreRange().including(groups_of([[Grade(2.2)]])))
    told = [[Grade(0.9, parts={"acc": 1.0})], [Grade(1.5, parts={"acc": 0.0})], [FAILED], [FAILED]]
    assert figures(told)["eval/accuracy"] == 0.25


def steps_until_stop(steps, limit=0.05):
    history = []
    for number, rows in enumerate(steps, 1):
        try:
            history = check_failures(groups_of(rows), limit, history)
        except CannotLearn:
            return number
    return None


def test_the_limit_passes_strays_and_stops_a_reward_that_keeps_failing():
    good, bad, idle = [GOOD] * 2, [FAILED] * 2, [Grade()] * 2
    assert steps_until_stop([[bad], *[[good]] * 50] * 5) is None
    assert steps_until_stop([[good, idle, idle]] * 5) is None
    assert steps_until_stop([[good, bad]] * 5) == 2
    assert steps_until_stop([[good, bad]] * 5, limit=0.5) is None
    assert steps_until_stop([[good, bad]], limit=0) == 1
    assert steps_until_stop([[idle, idle]], limit=1) == 1
    # However long the run has been healthy, the sixth failure in a hundred stops it.
    assert steps_until_stop([[good] * 10] * 50 + [[bad]] * 9) == 56


@pytest.fixture
def words(small, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    return [*small, "algo=grpo", "data.shuffle=false", f"reward.function={tmp_path}/mine.py:fussy"]


def test_the_limit_remembers_failures_across_a_resume(words, tmp_path):
    words += [f"reward.function={tmp_path}/mine.py:rare"]
    runs.here(tmp_path / "run", *words, "train.steps=1")
    with pytest.raises(CannotLearn, match=r"failures on 8 of the last 36 responses.* saved at step 2"):
        runs.here(tmp_path / "run", *words)


def test_a_resumed_run_counts_its_failures_as_an_unbroken_one(small, tmp_path):
    runs.assert_resumes(tmp_path, *small, runs.reward("fussy"), "reward.max_failed=0.9", runs.HELD_OUT)
    assert all(row["reward/failures"] for row in runs.metrics(tmp_path / "whole") if row["step"] > 2)


def test_a_runs_means_count_its_failures(words, tmp_path):
    folder = runs.here(tmp_path / "run", *words, "train.steps=1", "reward.max_failed=0.9")
    (row,), (samples,) = runs.metrics(folder), runs.rollouts(folder)
    scores = [sample["score"] for sample in samples]
    assert set(scores) == {None, -2, -3} and row["reward/failures"] == scores.count(None)
    assert row["reward/mean"] == row["sampling/score"] == pytest.approx(np.mean([score or -3 for score in scores]))


def test_evaluate_writes_its_responses_and_is_held_to_the_limit(words, tmp_path):
    job = runs.prepare(tmp_path / "run", ["evaluate", *words, runs.HELD_OUT, "eval.samples=2"])
    job.folder.mkdir(exist_ok=True)
    with pytest.raises(CannotLearn, match=r"of the last 20 responses.*could not convert"):
        evaluate.run(job.config, runs.CPU, Peers(), {})
    assert len(runs.lines(job.folder / "rollouts/step-0.jsonl")) == 20

    job.config.reward = dataclasses.replace(job.config.reward, max_failed=0.9)
    evaluate.run(job.config, runs.CPU, Peers(), {})
    (row,), samples = runs.metrics(job.folder), runs.lines(job.folder / "rollouts/step-0.jsonl")
    assert row["eval/reward"] == pytest.approx(np.mean([sample["score"] or -3 for sample in samples]))
    assert row["eval/failures"] == sum(len(sample["response"]) <= 4 for sample in samples)
