"""rollout.step_tokens: responses that go on under the next step's weights."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import callers, runs, tiny
from trainers.algorithms.rl.group import EpisodeSummary, Group
from trainers.algorithms.rl.selection import select_informative
from trainers.config.errors import CannotLearn
from trainers.rewards.base import Grade


@pytest.fixture(scope="module")
def words(small):
    return [*small, "algo=dr_grpo", "data.shuffle=false", "rollout.max_new_tokens=20", "rollout.step_tokens=8"]


def by_sample(folder):
    steps = enumerate(runs.rollouts(folder), 1)
    return {(sample["group"], sample["sample"]): (step, sample) for step, samples in steps for sample in samples}


def test_under_the_same_weights_the_same_responses_finish_later_and_none_is_lost(words, tmp_path):
    words = [*words, "optim.lr=0", "train.steps=null", "train.epochs=2"]
    whole = by_sample(runs.here(tmp_path / "whole", *words, "rollout.step_tokens=null"))
    folder = runs.here(tmp_path / "partial", *words)
    partial, rows = by_sample(folder), runs.metrics(folder)
    assert {key: sample["response_ids"] for key, (_, sample) in partial.items()} == {
        key: sample["response_ids"] for key, (_, sample) in whole.items()
    }
    ages = []
    for (group, _), (step, sample) in partial.items():
        begun = group // 3 + 1
        longest = max(len(other["response_ids"]) for (one, _), (_, other) in partial.items() if one == group)
        assert step == min(begun + (longest - 1) // 8, len(rows))  # The last step finishes all that is left.
        if step == 4:
            ages += [step - begun - token // 8 for token in range(len(sample["response_ids"]))]
    assert rows[3]["rollout/staleness"] == pytest.approx(np.mean(ages)) and max(ages) == 2
    assert rows[-1]["rollout/unfinished"] == 0 < rows[-2]["rollout/unfinished"]


@pytest.mark.parametrize("correction", ["none", "token", "sequence"])
def test_each_token_is_weighted_by_the_policy_that_drew_it(correction, small, model_folder, tmp_path):
    words = [word for word in small if not word.startswith("optim.")]
    words += ["algo=dr_grpo", "algo.loss_aggregation=token-mean", "data.shuffle=false", *callers.PLAIN_SGD]
    words += ["optim.lr=0.2", "rollout.max_new_tokens=20", "rollout.step_tokens=12", "train.batch_size=8"]
    words += [f"algo.correction={correction}", *["rollout.importance_cap=1.1"] * (correction != "none")]
    runs.here(tmp_path, *words, "train.steps=1")
    first, second = tiny.model(), AutoModelForCausalLM.from_pretrained(tmp_path / "final").eval()
    before = {name: value.clone() for name, value in second.state_dict().items()}
    samples = runs.rollouts(runs.here(tmp_path, *words, "train.steps=2"))[1]
    seen = []

    def weights(sample, log_probs):
        gaps = log_probs - tiny.stock_log_probs(first, sample["prompt_ids"], sample["response_ids"]).detach()
        gaps[12 if sample["group"] < 8 else 0 :] = 0  # These were drawn in the second step.
        seen.extend(gaps.exp().tolist())
        return {"none": torch.zeros(()), "token": gaps, "sequence": gaps.sum()}[correction].exp().clamp(max=1.1)

    gradient = {name: 0.2 * value for name, value in callers.stock_gradient(samples, second, weights).items()}
    assert min(seen) < 0.98 and max(seen) > 1.1
    callers.assert_stepped_by(gradient, before, runs.weights(tmp_path))


@pytest.mark.parametrize("more", [["algo=dapo"], ["algo=ppo", "model.lora.rank=2"]], ids=" ".join)
def test_a_checkpoint_holds_the_unfinished_responses(more, words, tmp_path):
    runs.assert_resumes(tmp_path, *words, *more)
    assert (tmp_path / "whole/checkpoints/step-2/algorithm-0.safetensors").exists()
    assert runs.metrics(tmp_path / "whole")[2]["rollout/staleness"] > 0


@pytest.mark.parametrize("change", ["rollout.step_tokens=null", "rollout.samples=3", "rollout.max_new_tokens=9"])
def test_a_resume_that_they_do_not_fit_draws_the_unfinished_groups_again(change, words, tmp_path):
    words = [*words, "rollout.step_tokens=13", "train.batch_size=8"]
    runs.here(tmp_path, *words, "train.steps=1")
    folder = runs.here(tmp_path, *words, "train.steps=2", "rollout.step_tokens=20", change)
    assert {group for group, _ in by_sample(folder)} == set(range(16))
    assert runs.metrics(folder)[1]["global_batch_size"] > 8 and runs.metrics(folder)[1]["rollout/logprob_gap"] < 1e-5


def test_a_run_in_which_nothing_finishes_says_why(words, tmp_path):
    with pytest.raises(CannotLearn, match=r"No group has finished within rollout\.step_tokens"):
        runs.here(tmp_path, *words, "train.steps=1", "rollout.step_tokens=1")


def test_dynamic_sampling_counts_an_unfinished_group_by_its_chance_and_an_earlier_one_not_at_all():
    kinds = {3: "informative", 4: "unfinished", 10: "tied", 11: "unfinished", 12: "informative", 13: "unfinished"}

    def collect(wanted):
        positions = [*([3, 4] if wanted.start == 10 else []), *wanted]
        scores = {"informative": [0, 1], "tied": [1, 1], "unfinished": []}
        return [
            Group(position, None, [EpisodeSummary((), is_finished=bool(values))], [Grade(value) for value in values])
            for position in positions
            for values in [scores[kinds.get(position, "informative")]]
        ]

    selection = select_informative(collect, range(10, 30), batch_size=2, kept_fraction=0.5)
    positions = [[group.position for group in part] for part in (selection.kept, selection.seen, selection.unfinished)]
    assert positions == [[3, 12], [3, 10, 12], [4, 11, 13]] and not selection.is_short
