"""A user's own algorithm, sampler or dataset: what it adds is trained, and its errors lose nothing."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import modules, runs
from trainers.run.run_files import saved_steps

MINE = """
import itertools
from pathlib import Path

from tests.support.modules import Points
from trainers.algorithms.policy_gradient import PolicyGradient
from trainers.algorithms.ppo import PPO
from trainers.rollout.builtin import BuiltinSampler


class Restless(PolicyGradient):
    def loss(self, scores, pack):
        loss, metrics = super().loss(scores, pack)
        return loss, metrics | {"actor/likelihood": (pack.values("weight") * scores.log_probs).sum()}


class Curious(PolicyGradient):
    def loss(self, scores, pack):
        return -(pack.values("weight") * scores.entropy).sum(), super().loss(scores, pack)[1]


class Doubled(PPO):
    def loss(self, scores, pack):
        loss, metrics = super().loss(scores, pack)
        return 2 * loss, metrics


class Failing(PolicyGradient):
    def loss(self, scores, pack):
        is_last_rank = self.context.peers.rank == self.context.peers.size - 1
        if self.context.steps[0] == 2 and is_last_rank and Path(__file__).with_name("broken").exists():
            raise KeyError("in my loss")
        return super().loss(scores, pack)


class FailingLater(PolicyGradient):
    def batches(self, engine, step):
        for number, update in enumerate(super().batches(engine, step)):
            if (step, number) == (2, 1) and Path(__file__).with_name("broken").exists():
                raise KeyError("in my second update")
            yield update


class Shortened(PolicyGradient):
    def batches(self, engine, step):
        return itertools.islice(super().batches(engine, step), 1 if step == 2 else None)


class Unreadable(Points):
    def __getitem__(self, index):
        if index == 14 and Path(__file__).with_name("broken").exists():
            raise KeyError("in my dataset")
        return super().__getitem__(index)


class Sampler(BuiltinSampler):
    def __init__(self, config, device):
        super().__init__(config, device)
        print(config.rollout.options)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_an_own_term_reaches_the_samples_of_zero_advantage(small, mine, model_folder, tmp_path):
    words = [
        *small,
        "algo=rloo",
        "algo.loss_aggregation=token-mean",
        runs.reward("some_constant"),
        "data.shuffle=false",
    ]
    run = runs.here(tmp_path / "run", *words, f"algo._target_={mine}:Restless", "train.steps=1")
    stock, log_probs = AutoModelForCausalLM.from_pretrained(model_folder), []
    (samples,) = runs.rollouts(run)
    for sample in samples:
        ids = torch.tensor(sample["prompt_ids"] + sample["response_ids"])
        every = stock(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        log_probs.append(every[-len(sample["response_ids"]) :])
    assert any(sample["advantage"] == 0 for sample in samples)
    assert runs.metrics(run)[0]["actor/likelihood"] == pytest.approx(torch.cat(log_probs).mean().item(), rel=1e-4)


def test_an_entropy_bonus_raises_the_entropy(small, mine, tmp_path):
    rows = runs.metrics(runs.here(tmp_path / "run", *small, "algo=rloo", f"algo._target_={mine}:Curious"))
    assert rows[0]["grad_norm"] > 0 and rows[-1]["actor/entropy"] > rows[0]["actor/entropy"]


def test_ppo_calls_the_loss_of_a_subclass(small, mine, tmp_path):
    words = [*small, "algo=ppo", "train.steps=1"]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *words))
    (own,) = runs.metrics(runs.here(tmp_path / "own", *words, f"algo._target_={mine}:Doubled"))
    assert own["grad_norm"] == pytest.approx(2 * plain["grad_norm"])


def test_an_own_sampler_gets_its_options(small, mine, tmp_path, capsys):
    runs.here(tmp_path / "run", *small, "train.steps=1", f"rollout._target_={mine}:Sampler", "rollout.options.x=1")
    assert "{'x': 1}" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["loss", "dataset"])
def test_an_error_saves_the_last_whole_step(place, small, mine, tmp_path):
    words = [*small, "algo=grpo", f"algo._target_={mine}:Failing"]
    if place == "dataset":
        words = [*modules.SETTINGS, f"data.dataset._target_={mine}:Unreadable", "data.dataset.size=30"]
    words.append("data.shuffle=false")
    (tmp_path / "broken").touch()
    with pytest.raises(KeyError, match=f"in my {place}"):
        runs.here(tmp_path / "run", *words)
    assert saved_steps(tmp_path / "run") == [2] and runs.summary(tmp_path / "run")["status"] == "failed"
    (tmp_path / "broken").unlink()
    runs.assert_same(runs.here(tmp_path / "run", *words), runs.here(tmp_path / "whole", *words), tolerance=0)


def test_an_error_after_a_steps_first_update_saves_that_too(small, mine, tmp_path):
    plain = [*small, "algo=grpo", "train.mini_batch_size=2"]
    words = [*plain, f"algo._target_={mine}:FailingLater"]
    (tmp_path / "broken").touch()
    for _ in range(2):
        with pytest.raises(KeyError, match="in my second update"):
            runs.here(tmp_path / "run", *words)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["unfinished-step-2"]
    (tmp_path / "broken").unlink()

    renamed = shutil.copytree(tmp_path / "run", tmp_path / "renamed")
    (renamed / "checkpoints/unfinished-step-2").rename(renamed / "checkpoints/step-2")
    shortened = runs.here(tmp_path / "shortened", *plain, f"algo._target_={mine}:Shortened")
    torch.testing.assert_close(runs.weights(runs.here(renamed, *words)), runs.weights(shortened), atol=0, rtol=0)

    runs.assert_same(runs.here(tmp_path / "run", *words), runs.here(tmp_path / "whole", *words), tolerance=0)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-3"]


@pytest.mark.launch
def test_an_error_on_one_rank_has_all_ranks_save(small, mine, tmp_path):
    words = [*small, "algo=grpo", f"algo._target_={mine}:Failing"]
    (tmp_path / "broken").touch()
    result = runs.command(*words, "hw=cpu2", "output_dir=run", cwd=tmp_path)
    assert result.returncode == 1 and "Rank 1 failed with KeyError: 'in my loss'" in result.stderr
    assert "is saved at step 2" in result.stdout and saved_steps(tmp_path / "run") == [2]
    (tmp_path / "broken").unlink()
    runs.assert_same(runs.here(tmp_path / "run", *words), runs.here(tmp_path / "whole", *words))
