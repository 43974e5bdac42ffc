"""Whole runs, against the papers' formulas written out over stock transformers and torch."""

import copy
import itertools
import shutil
from statistics import fmean, median, stdev

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny
from tests.support.functions import own
from trainers.config.errors import CannotLearn

DAPO = {"low": 0.2, "high": 0.28, "dual": 10, "kl": 0, "buffer": 2, "aggregation": "token-mean"}
GRPO = {"low": 0.2, "high": 0.2, "dual": 3, "kl": 0.001, "buffer": 0, "aggregation": "seq-mean-token-mean"}
SOME_ALIKE = [
    "algo.dynamic_sampling=false",
    "algo.overlong_buffer=0",
    runs.reward("some_constant"),
    "data.shuffle=false",
]
CASES = {
    "dapo": ([], DAPO),
    "grpo": (["algo=grpo"], GRPO),
    "mini-batches and epochs": (
        ["train.mini_batch_size=2", "algo.epochs_per_rollout=2"],
        DAPO | {"mini": 2, "epochs": 2},
    ),
    "strong KL, summed, at a temperature": (
        ["algo=grpo", "algo.kl_coef=0.5", "algo.loss_aggregation=seq-mean-token-sum", "rollout.temperature=0.6"],
        GRPO | {"kl": 0.5, "aggregation": "seq-mean-token-sum", "temperature": 0.6},
    ),
    "dr_grpo": (["algo=dr_grpo"], GRPO | {"kl": 0, "aggregation": "constant", "baseline": "mean"}),
    "rloo": (["algo=rloo"], GRPO | {"kl": 0, "aggregation": "seq-mean-token-sum", "baseline": "others"}),
    "gspo": (
        ["algo=gspo", "train.mini_batch_size=2", "algo.epochs_per_rollout=2"],
        GRPO | {"kl": 0, "low": 3e-4, "high": 4e-4, "dual": 1e9, "mini": 2, "epochs": 2, "by_sequence": True},
    ),
    "cispo": (
        ["algo=cispo", "algo.clip_high=0.05", "train.mini_batch_size=2", "algo.epochs_per_rollout=2"],
        DAPO | {"high": 0.05, "mini": 2, "epochs": 2, "objective": "cispo"},
    ),
    "an entropy bonus, also where the advantage is zero": (
        [*SOME_ALIKE, "algo.entropy_coef=0.3", "rollout.temperature=0.8"],
        DAPO | {"buffer": 0, "entropy": 0.3, "temperature": 0.8},
    ),
    "own functions, also where the advantage is zero": (
        [*SOME_ALIKE, own("algo.policy_loss", "pulled"), own("algo.advantage", "median"), "algo.options.pull=0.1"],
        DAPO | {"buffer": 0, "objective": "pulled", "baseline": "median"},
    ),
    "truncated responses masked": (["algo=grpo", "algo.mask_truncated=true"], GRPO | {"mask": True}),
    "zero advantages stay in the denominator": (SOME_ALIKE, DAPO | {"buffer": 0}),
}


def advantages(group, buffer, baseline):
    penalties = [min(0, (12 - buffer - len(s["response_ids"])) / buffer) if buffer else 0 for s in group]
    rewards = [s["score"] + penalty for s, penalty in zip(group, penalties, strict=True)]
    assert [s["reward"] for s in group] == pytest.approx(rewards)
    if baseline == "median":
        return [reward - median(rewards) for reward in rewards]
    if baseline == "others":
        return [reward - fmean(rewards[:i] + rewards[i + 1 :]) for i, reward in enumerate(rewards)]
    return [(reward - fmean(rewards)) / (1 if baseline == "mean" else stdev(rewards) + 1e-6) for reward in rewards]


def replay(
    folder,
    steps,
    low,
    high,
    dual,
    kl,
    buffer,
    aggregation,
    mini=3,
    epochs=1,
    temperature=1.0,
    mask=False,
    baseline="scaled",
    by_sequence=False,
    objective="clip",
    entropy=0,
):
    """Train on the samples that a run dumped. Returns the model, and each step's loss and gradient norm."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    history = []

    def log_probs(of, sample):
        return tiny.stock_log_probs(of, sample["prompt_ids"], sample["response_ids"], temperature)

    def token_losses(sample, old):
        new, advantage = log_probs(model, sample), sample["advantage"]
        ratio = (new - log_probs(old, sample).detach()).exp()
        ratio = ratio.prod() ** (1 / len(ratio)) if by_sequence else ratio
        loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high))
        loss = loss.clamp(max=-advantage * dual) if advantage < 0 else loss
        if objective == "cispo":
            loss = -ratio.detach().clamp(max=1 + high) * advantage * new
        if objective == "pulled":
            loss = -advantage * ratio.clamp(max=1 + high) + 0.1 * new
        if entropy:
            logits = model(torch.tensor([sample["prompt_ids"] + sample["response_ids"][:-1]])).logits[0, -len(new) :]
            loss = loss - entropy * torch.distributions.Categorical(logits=logits / temperature).entropy()
        difference = new - log_probs(reference, sample).detach()
        return loss + kl * ((-difference).exp() + difference - 1).clamp(max=10)

    for samples in steps:
        old, updates = copy.deepcopy(model), []
        groups = [list(group) for _, group in itertools.groupby(samples, lambda sample: sample["group"])]
        for group in groups:
            assert [s["advantage"] for s in group] == pytest.approx(advantages(group, buffer, baseline), abs=1e-9)
        for start in [*range(0, len(groups), mini)] * epochs:
            batch = [s for group in groups[start : start + mini] for s in group]
            losses = [token_losses(s, old) for s in batch if not mask or s["response_ids"][-1] in (tiny.EOS, tiny.STOP)]
            loss = {
                "token-mean": torch.cat(losses).mean(),
                "seq-mean-token-mean": torch.stack([one.mean() for one in losses]).mean(),
                "seq-mean-token-sum": torch.stack([one.sum() for one in losses]).mean(),
                "constant": torch.cat(losses).sum() / (len(losses) * 12),
            }[aggregation]
            optimizer.zero_grad()
            loss.backward()
            updates.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
            optimizer.step()
        history.append([fmean(column) for column in zip(*updates, strict=True)])
    return model, history


@pytest.mark.parametrize("case", CASES)
def test_a_run_equals_the_formulas_on_the_stock_model(case, small, model_folder, tmp_path):
    overrides, settings = CASES[case]
    runs.here(tmp_path, *small, *overrides)
    expected, history = replay(model_folder, runs.rollouts(tmp_path), **settings)
    for row, pair in zip(runs.metrics(tmp_path), history, strict=True):
        assert [row["loss"], row["grad_norm"]] == pytest.approx(pair, rel=1e-3, abs=1e-5)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), atol=5e-5, rtol=0)
    if "epochs" in settings:
        assert all(row["actor/pg_clipfrac"] > 0 and row["updates"] == 4 for row in runs.metrics(tmp_path))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_reward_rises(precision, small, tmp_path):
    words = ["train.steps=20", "algo.overlong_buffer=0", "algo.max_empty_steps=20", f"train.precision={precision}"]
    runs.here(tmp_path, *small, *words)  # once it has learned all, a step may keep no group
    rewards = [row["sampling/score"] for row in runs.metrics(tmp_path)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.25


def test_the_ratio_is_one_before_any_update_at_any_temperature_and_top_p(small, tmp_path):
    runs.here(tmp_path, *small, "algo=grpo", "rollout.temperature=0.6", "rollout.top_p=0.8")
    rows = runs.metrics(tmp_path)
    assert all(row["rollout/logprob_gap"] < 1e-5 and row["actor/ppo_kl"] == 0 for row in rows)
    assert rows[0]["actor/kl_loss"] == 0 < rows[1]["actor/kl_loss"]
    assert all(row["timing/old_log_p"] == 0 for row in rows)


def test_either_eos_ends_a_response_and_is_kept(small, tmp_path):
    samples = [s for step in runs.rollouts(runs.here(tmp_path, *small, "rollout.samples=16")) for s in step]
    assert {s["response_ids"][-1] for s in samples if len(s["response_ids"]) < 12} == {tiny.EOS, tiny.STOP}
    assert not {tiny.EOS, tiny.STOP} & {token for s in samples for token in s["response_ids"][:-1]}


def test_dynamic_sampling_keeps_the_first_informative_groups_and_moves_just_past_them(small, tmp_path):
    runs.here(tmp_path, *small, runs.reward("some_constant"), "data.shuffle=false", "train.batch_size=2")
    assert [sorted({s["group"] for s in step}) for step in runs.rollouts(tmp_path)] == [[0, 3], [6, 9], [10, 13]]
    assert [row["sampling/kept_fraction"] for row in runs.metrics(tmp_path)] == [2 / 4, 2 / 6, 2 / 4]


def test_a_short_batch_is_trained_on_and_an_empty_one_skipped(small, tmp_path, caplog):
    overrides = ["data.shuffle=false", "train.batch_size=2", "algo.max_sampling_rounds=1"]
    rows = runs.metrics(runs.here(tmp_path, *small, runs.reward("some_constant"), *overrides))
    assert [(row["global_batch_size"], row["updates"]) for row in rows] == [(1, 1), (1, 1), (0, 0)]
    assert "Step 1 trains on a short batch" in caplog.text and "Step 3 is skipped" in caplog.text


def test_a_constant_reward_stops_the_run_saved(small, tmp_path):
    with pytest.raises(CannotLearn, match="too hard or too easy"):
        runs.here(tmp_path, *small, runs.reward("constant"), "train.steps=9")
    assert runs.summary(tmp_path)["status"] == "stopped"
    assert (tmp_path / "checkpoints" / "step-2" / "state.json").exists() and runs.weights(tmp_path)


def test_a_batch_that_is_all_masked_changes_nothing(small, tmp_path, caplog):
    model = tiny.model()
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path / "endless")
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = None
    tokenizer.save_pretrained(tmp_path / "endless")
    words = ["algo.mask_truncated=true", "optim.weight_decay=1", "algo.max_cut_steps=1"]  # No limit would end these.
    with pytest.raises(CannotLearn, match=r"No step had a gradient.*algo\.mask_truncated"):
        runs.here(tmp_path, *small, f"model.path={tmp_path / 'endless'}", "data.chat_template=none", *words)
    assert [(row.get("loss"), row["updates"]) for row in runs.metrics(tmp_path)] == [(None, 0)] * 3
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in runs.weights(tmp_path).items())
    assert "100% of responses are cut off" in caplog.text and "trains nothing" in caplog.text


def test_a_step_says_when_it_has_nothing_to_learn_from(small, tmp_path, caplog):
    with pytest.raises(CannotLearn, match="No step had a gradient"):
        runs.here(tmp_path, *small, "algo=rloo", runs.reward("constant"), "rollout.top_k=-1")
    assert "nothing to learn" in caplog.text


def test_a_reward_that_fails_is_counted_and_never_trained_on(small, model_folder, tmp_path, caplog):
    overrides = ["algo=grpo", "data.shuffle=false", "train.batch_size=5", "train.steps=1", "reward.timeout_seconds=1"]
    runs.here(tmp_path, *small, runs.reward("flaky"), *overrides, "reward.max_failed=0.7")
    (row,), (samples,) = runs.metrics(tmp_path), runs.rollouts(tmp_path)
    assert [s["reward"] is None for s in samples] == [True] * 14 + [False] * 6
    assert row["reward/failures"] == 14
    assert row["reward/mean"] == pytest.approx(sum(s["reward"] for s in samples[14:]) / 20)
    assert "line 1, it raised ValueError: bad row" in caplog.text
    _, ((loss, norm),) = replay(model_folder, [samples[14:]], **GRPO)  # as if the others had never been drawn
    assert [row["loss"], row["grad_norm"]] == pytest.approx([loss, norm], rel=1e-3, abs=1e-5)


def test_a_prompt_that_comes_again_gets_new_samples(small, tmp_path):
    rows = tiny.write_rows(tmp_path / "one.jsonl", [{"question": "1+1?"}])
    steps = runs.rollouts(runs.here(tmp_path / "run", *small, f"data.train={rows}", "algo=grpo", "optim.lr=0"))
    groups = [str([s["response_ids"] for s in step[start : start + 4]]) for step in steps for start in (0, 4, 8)]
    assert len(set(groups)) == 9


def test_a_reward_that_always_fails_stops_the_run(small, tmp_path):
    with pytest.raises(CannotLearn, match=r"failed on all .* raised KeyError"):
        runs.here(tmp_path, *small, runs.reward("broken"))
    assert not (tmp_path / "checkpoints").exists()  # nothing was trained


def test_a_base_model_stops_at_the_token_that_closes_a_turn(small, model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "generation_config.json").unlink()  # which alone calls <stop> an EOS
    tiny.tokenizer(tiny.TEMPLATE.replace("<eos>", "<stop>")).save_pretrained(base)
    run = runs.here(tmp_path / "run", *small, f"model.path={base}", "rollout.max_new_tokens=40")
    responses = [sample["response_ids"] for step in runs.rollouts(run) for sample in step]
    assert any(ids[-1] == tiny.STOP for ids in responses) and not any(tiny.STOP in ids[:-1] for ids in responses)


def test_evaluation_is_greedy_and_leaves_training_alone(small, model_folder, tmp_path):
    watched = runs.here(tmp_path / "a", *small, runs.HELD_OUT, "eval.every=2", "eval.max_rows=4")
    assert runs.rollouts(watched) == runs.rollouts(runs.here(tmp_path / "b", *small))
    rows = runs.metrics(watched)
    assert [row["step"] for row in rows if "eval/reward" in row] == [0, 2, 3]

    stock, tokenizer, shares = AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer(), []
    for row in runs.lines(runs.HELD_OUT_FILE)[:4]:
        ids = tokenizer(f"<user>{row['question']}<eos><assistant>", return_tensors="pt").input_ids
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
        text = tokenizer.decode(output[0, ids.shape[1] :]).removesuffix("<eos>").removesuffix("<stop>")
        shares.append(sum(map(str.isdigit, text)) / max(len(text), 1))
    assert rows[0]["eval/reward"] == pytest.approx(fmean(shares))
