"""PPO against its formulas, written out over stock transformers one sequence at a time."""

import copy
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support import runs, tiny
from trainers.checkpoint.tensor_files import TensorReader
from trainers.config.errors import ConfigError

PPO = ["algo=ppo", "algo.critic_lr=2e-2"]


class Replay:
    def __init__(self, folder, critic=None, kl=0.001, gamma=1.0, lam=1.0, mini=12, epochs=1, warmup=0, clip=0.5):
        self.actor = AutoModelForCausalLM.from_pretrained(folder)
        self.reference, self.body = copy.deepcopy(self.actor), copy.deepcopy(self.actor.base_model)
        self.head = torch.nn.Linear(32, 1)
        self.head.load_state_dict({"weight": torch.zeros(1, 32), "bias": torch.zeros(1)})
        if critic:
            scorer = AutoModelForSequenceClassification.from_pretrained(critic)
            self.body, self.head.weight = scorer.model, scorer.score.weight
        self.optimizers = [
            torch.optim.AdamW(parameters, lr=lr, eps=1e-3, weight_decay=0)
            for parameters, lr in (
                ([*self.body.parameters(), *self.head.parameters()], 2e-2),
                (self.actor.parameters(), 1e-2),
            )
        ]
        self.kl, self.gamma, self.lam, self.mini, self.epochs, self.warmup, self.clip = (
            kl,
            gamma,
            lam,
            mini,
            epochs,
            warmup,
            clip,
        )

    def values(self, s):
        hidden = self.body(torch.tensor([s["prompt_ids"] + s["response_ids"][:-1]]))[0]
        return self.head(hidden)[0, len(s["prompt_ids"]) - 1 :, 0]

    def log_probs(self, model, s):
        return tiny.stock_log_probs(model, s["prompt_ids"], s["response_ids"])

    @torch.no_grad()
    def prepare(self, s):
        s["old"], s["value"] = self.log_probs(self.actor, s), self.values(s)
        s["kl"] = s["old"] - self.log_probs(self.reference, s)
        rewards, s["gae"] = -self.kl * s["kl"], torch.zeros_like(s["old"])
        rewards[-1] += s["reward"]
        later = next_value = 0
        for t in reversed(range(len(rewards))):
            later = rewards[t] + self.gamma * next_value - s["value"][t] + self.gamma * self.lam * later
            s["gae"][t], next_value = later, s["value"][t]

    def step(self, number, samples):
        for s in samples:
            self.prepare(s)

        def joined(name, of=samples):
            return torch.cat([s[name] for s in of])

        everything, vf_losses, pg_losses = joined("gae"), [], []
        for start in [*range(0, len(samples), self.mini)] * self.epochs:
            batch = samples[start : start + self.mini]
            values, old = torch.cat([self.values(s) for s in batch]), joined("value", batch)
            returns = joined("gae", batch) + old
            errors = [(v - returns) ** 2 for v in (values, old + (values - old).clamp(-self.clip, self.clip))]
            vf_losses.append(self.descend(0, torch.maximum(*errors).mean() / 2))
            if number > self.warmup:
                advantage = (joined("gae", batch) - everything.mean()) / (everything.var() + 1e-8).sqrt()
                ratio = (torch.cat([self.log_probs(self.actor, s) for s in batch]) - joined("old", batch)).exp()
                loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                pg_losses.append(self.descend(1, torch.where(advantage < 0, loss.minimum(-3 * advantage), loss).mean()))
        return {
            "critic/vf_loss": fmean(vf_losses),
            **({"loss": fmean(pg_losses)} if pg_losses else {}),
            "critic/explained_variance": 1 - (everything.var() / (everything + joined("value")).var()).item(),
            "actor/reward_kl": fmean(s["kl"].mean().item() for s in samples),
        }

    def descend(self, which, loss):
        optimizer = self.optimizers[which]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        return loss.item()


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        ([], {}),
        (["algo.kl_coef=0.3", "algo.gamma=0.9", "algo.lam=0.8"], {"kl": 0.3, "gamma": 0.9, "lam": 0.8}),
        (
            ["train.mini_batch_size=2", "algo.epochs_per_rollout=2", "algo.critic_warmup=1", "algo.clip_value=0.1"],
            {"mini": 8, "epochs": 2, "warmup": 1, "clip": 0.1},
        ),
        (["algo.critic_path=SCORER", "train.micro_tokens=10"], {"critic": True}),
    ],
    ids=["defaults", "KL and discounts", "mini-batches, warm-up and clipping", "a reward model as the critic"],
)
def test_a_run_equals_the_formulas(overrides, settings, small, model_folder, reward_model, tmp_path):
    runs.here(tmp_path, *small, *PPO, *(item.replace("SCORER", str(reward_model)) for item in overrides))
    replay = Replay(model_folder, **settings | {"critic": settings.get("critic") and reward_model})
    for row, samples in zip(runs.metrics(tmp_path), runs.rollouts(tmp_path), strict=True):
        assert "advantage" not in samples[0]
        expected = replay.step(row["step"], samples)
        assert ("loss" in row) == ("loss" in expected)
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)
    assert "clip" not in settings or row["critic/vf_clipfrac"] > 0
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(trained.state_dict(), replay.actor.state_dict(), atol=1e-4, rtol=0)
    head = TensorReader(tmp_path / "checkpoints/step-3/critic")("value_head.weight")["weight"]
    torch.testing.assert_close(head, replay.head.weight.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("overrides", [[], ["model.lora.rank=8", "train.precision=bf16"]], ids=str)
def test_the_reward_rises(overrides, small, tmp_path):
    sizes = ["train.steps=25", "train.batch_size=16", "rollout.samples=1"]
    runs.here(tmp_path, *small, *PPO, *overrides, *sizes, "algo.max_cut_steps=0")  # Endless digits score best.
    rewards = [row["reward/mean"] for row in runs.metrics(tmp_path)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.25


def test_the_kl_coefficient_adapts(small, tmp_path):
    adaptive = ["algo.kl_coef=0.1", "algo.kl_target=1e-6", "algo.kl_horizon=24"]  # two steps' samples
    rows = runs.metrics(runs.here(tmp_path, *small, *PPO, *adaptive))
    assert rows[0]["actor/reward_kl"] == 0 and rows[1]["actor/reward_kl"] > 1e-5
    assert [row["actor/kl_coef"] for row in rows] == pytest.approx([0.1, 0.09, 0.099])


def test_the_critic_learns_ten_times_as_fast_by_default(small, tmp_path):
    runs.here(tmp_path, *small, "algo=ppo", "train.steps=1", "optim.eps=1e-9")
    bias = TensorReader(tmp_path / "checkpoints/step-1/critic")("value_head.bias")["weight"]
    assert bias.item() == pytest.approx(0.1, rel=1e-4)  # Adam's first step is as long as its rate


def test_a_model_on_the_plain_path_has_a_critic_too(small, tmp_path):
    runs.here(tmp_path, *small, *PPO, f"model.path={tiny.save(tmp_path / 'mamba', 'mamba')}")
    replay = Replay(tmp_path / "mamba")
    for row, samples in zip(runs.metrics(tmp_path), runs.rollouts(tmp_path), strict=True):
        assert row["critic/vf_loss"] == pytest.approx(replay.step(row["step"], samples)["critic/vf_loss"], rel=2e-3)


def test_a_critic_with_another_vocabulary_is_refused(small, tmp_path):
    other = tiny.save(tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"e":', '"z":'))
    with pytest.raises(ConfigError, match="another vocabulary"):
        runs.here(tmp_path, *small, *PPO, f"algo.critic_path={other}")
