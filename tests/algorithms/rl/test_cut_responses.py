"""A run whose responses are all cut off stops, unless it can learn from them."""

import contextlib
import dataclasses

import pytest

from tests.support import runs, tiny
from trainers.algorithms.rl import truncation
from trainers.config.errors import CannotLearn
from trainers.rollout.builtin import BuiltinSampler
from trainers.run import checkpoint_record

CONSTANT = runs.reward("constant")
MESSAGE = r"For {} steps in a row, every response was cut off at rollout.max_new_tokens=2\. Raise it"


@pytest.fixture
def ending_rollouts(monkeypatch):
    """The numbers of the rollouts in which one response for each prompt ends. All others are reported as cut off."""
    ending, served = set(), []

    class Cutting(BuiltinSampler):
        @contextlib.contextmanager
        def serve(self, model, on_progress):
            def cut(*arguments):
                for index, responses in generate(*arguments):
                    group = [dataclasses.replace(one, truncated=True) for one in responses]
                    group[0] = dataclasses.replace(group[0], truncated=len(served) not in ending)
                    yield index, group

            served.append(None)
            with super().serve(model, on_progress) as generate:
                yield cut

    monkeypatch.setattr("trainers.rollout.builtin.BuiltinSampler", Cutting)
    return ending


@pytest.fixture
def words(small, ending_rollouts):
    return [*small, "algo=dr_grpo", "rollout.max_new_tokens=2", "algo.max_cut_steps=2"]


def run_to_the_end(folder, *words):
    """A constant reward never gives a gradient, which is reported only after the last step."""
    with pytest.raises(CannotLearn, match="No step had a gradient"):
        runs.here(folder, *words, CONSTANT)
    return runs.metrics(folder)


@pytest.mark.parametrize("more", [[CONSTANT], ["algo.mask_truncated=true"]], ids=["equal scores", "masked"])
def test_it_stops_saved_and_names_the_key(more, words, tmp_path):
    with pytest.raises(CannotLearn, match=MESSAGE.format(2)):
        runs.here(tmp_path, *words, *more)
    assert runs.summary(tmp_path)["status"] == "stopped"
    assert (tmp_path / "checkpoints" / "step-1" / "state.json").exists() and runs.weights(tmp_path)


def test_answers_that_are_right_by_chance_do_not_keep_it_going(words, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "add 1+1?", "answer": str(n)} for n in range(10)])
    math = ["reward=math", "reward.function=null", f"data.train={rows}", "train.batch_size=10", "rollout.samples=8"]
    with pytest.raises(CannotLearn, match=MESSAGE.format(2)):
        runs.here(tmp_path / "run", *words, *math)
    assert 0 < runs.metrics(tmp_path / "run")[0]["sampling/score"] < 1


def test_dynamic_sampling_names_the_cuts_as_the_cause(words, tmp_path):
    with pytest.raises(CannotLearn, match=MESSAGE.format(3)):
        runs.here(tmp_path, *words, CONSTANT, "algo=dapo", "algo.max_sampling_rounds=1", "algo.max_cut_steps=9")


def test_a_run_that_means_its_cuts_goes_on(words, tmp_path):
    differing = runs.metrics(runs.here(tmp_path / "scores differ", *words))
    for rows in (differing, run_to_the_end(tmp_path / "off", *words, "algo.max_cut_steps=0")):
        assert [row["rollout/truncated_fraction"] for row in rows] == [1, 1, 1]


def test_the_toy_run_goes_on(words, model_folder, tmp_path, monkeypatch):
    assert (runs.job().config.data.source, runs.job().config.model.path) == truncation.TOY_RUN
    monkeypatch.setattr(truncation, "TOY_RUN", ("file", str(model_folder)))
    assert len(run_to_the_end(tmp_path, *words)) == 3


def test_a_response_that_ends_starts_the_count_again(words, ending_rollouts, tmp_path):
    ending_rollouts.add(2)
    assert len(run_to_the_end(tmp_path, *words)) == 3


def test_a_resume_keeps_the_count_and_an_older_checkpoint_starts_it(words, tmp_path):
    run_to_the_end(tmp_path, *words, "train.steps=1")
    with pytest.raises(CannotLearn, match="saved at step 1"):
        runs.here(tmp_path, *words, CONSTANT)
    path = tmp_path / "checkpoints" / "step-1"
    record = checkpoint_record.read(path)
    del record["algorithm"]["cut_steps"]
    checkpoint_record.write(path, record)
    with pytest.raises(CannotLearn, match="saved at step 2"):
        runs.here(tmp_path, *words, CONSTANT)
