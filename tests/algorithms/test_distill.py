"""On-policy distillation against stock transformers, on the ids that a run has dumped."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import runs, tiny
from trainers.commands import evaluate, preview
from trainers.config import objective
from trainers.config.errors import ConfigError

REWARD = ["reward=python", runs.reward("digits")]


@pytest.fixture
def distill(common, other_model):
    sampling = ["rollout.samples=3", "rollout.max_new_tokens=8", "rollout.dump=true"]
    return [*common, "algo=distill", f"algo.teacher={other_model}", *sampling]


def log_probs(model, samples, temperature):
    return torch.cat([tiny.stock_log_probs(model, s["prompt_ids"], s["response_ids"], temperature) for s in samples])


@pytest.mark.parametrize(
    ("words", "reward_coef", "temperature"),
    [([], 0, 1), (["rollout.temperature=0.7", "rollout.samples=1"], 0, 0.7), ([*REWARD, "algo.reward_coef=3"], 3, 1)],
    ids=["alone", "one sample at a temperature", "with a reward"],
)
def test_gradients_and_weights_equal_the_stock_models(
    words, reward_coef, temperature, distill, model_folder, other_model, tmp_path
):
    runs.here(tmp_path, *distill, *words)
    student, teacher = (AutoModelForCausalLM.from_pretrained(path) for path in (model_folder, other_model))
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    for row, samples in zip(runs.metrics(tmp_path), runs.rollouts(tmp_path), strict=True):
        own = log_probs(student, samples, temperature)
        advantages = (log_probs(teacher, samples, temperature) - own).detach()
        assert row["distill/kl"] == pytest.approx(-advantages.mean().item(), rel=1e-4)
        assert ("sampling/score" in row) == ("reward/mean" in row) == bool(reward_coef)
        if reward_coef:
            scores = torch.tensor([sample["score"] for sample in samples]).view(-1, 3)
            in_group = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
            lengths = torch.tensor([len(sample["response_ids"]) for sample in samples])
            advantages += reward_coef * in_group.flatten().repeat_interleave(lengths)
        optimizer.zero_grad()
        (-advantages * own).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        assert row["grad_norm"] == pytest.approx(norm.item(), rel=5e-4)
        optimizer.step()
    saved = runs.weights(tmp_path)
    torch.testing.assert_close(saved, {name: student.state_dict()[name] for name in saved}, atol=1e-4, rtol=0)
    assert [path.name for path in (tmp_path / "checkpoints/step-3").iterdir() if path.is_dir()] == ["actor"]


def test_the_held_out_kl_is_that_of_the_whole_distributions(distill, model_folder, other_model, tmp_path):
    """With responses of one token the KL can be worked out. Neither greedy decoding nor top-k may bend the estimate."""
    words = ["rollout.max_new_tokens=1", "rollout.top_k=1", "eval.samples=400", runs.HELD_OUT]
    (row,) = runs.metrics(runs.call(evaluate, tmp_path, *distill, *words))
    models = [AutoModelForCausalLM.from_pretrained(path) for path in (model_folder, other_model)]
    divergences = []
    for held_out in runs.lines(runs.HELD_OUT_FILE):
        ids = torch.tensor([tiny.tokenizer().encode(f"<user>{held_out['question']}<eos><assistant>")])
        student, teacher = (model(input_ids=ids).logits[0, -1].log_softmax(0) for model in models)
        divergences.append((student.exp() * (student - teacher)).sum().item())
    assert row.keys() == {"step", "eval/kl", "eval/kl_stderr"}
    assert row["eval/kl"] == pytest.approx(sum(divergences) / len(divergences), abs=0.08)


def test_a_reward_of_no_weight_is_only_reported(distill, tmp_path, capsys):
    alone = runs.here(tmp_path / "alone", *distill, runs.HELD_OUT)
    shown = capsys.readouterr().out
    assert "score" not in shown and "Held-out KL" in shown
    watched = runs.here(tmp_path / "watched", *distill, runs.HELD_OUT, *REWARD, "algo.reward_coef=0")
    torch.testing.assert_close(runs.weights(watched), runs.weights(alone))
    assert {"eval/kl", "eval/reward"} <= runs.metrics(watched)[-1].keys()
    assert "distill/kl" in (alone / "report.html").read_text()
    assert [objective.metric(runs.job(*distill, *words).config) for words in ([], REWARD)] == [
        "distill/kl",
        "sampling/score",
    ]


@pytest.mark.parametrize("words", [[], ["model.lora.rank=2", "rollout.step_tokens=3"]], ids=str)
def test_a_resume_continues_exactly(words, distill, tmp_path):
    runs.assert_resumes(tmp_path, *distill, *words)


def test_a_response_without_a_score_learns_from_the_teacher_and_invents_no_figure(distill, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def sparse(prompts, completions, **_):\n    return [1 if len(text) % 2 else None for text in prompts]\n\n\n"
        "async def agent(client, question, **_):\n"
        "    await client.chat.completions.create(model='', messages=[{'role': 'user', 'content': question}])\n"
    )
    words = [*distill, "rollout.samples=1", runs.HELD_OUT, "train.steps=2"]
    alone = runs.here(tmp_path / "alone", *words)
    sparse = ["reward=python", f"reward.function={tmp_path}/mine.py:sparse", "algo.reward_coef=0"]
    torch.testing.assert_close(runs.weights(runs.here(tmp_path / "sparse", *words, *sparse)), runs.weights(alone))

    agent = [f"rollout.agent={tmp_path}/mine.py:agent", "algo.reward_coef=0"]
    last = runs.metrics(runs.here(tmp_path / "agent", *words, *agent))[-1]
    assert last["grad_norm"] > 0 and not {"sampling/score", "eval/reward", "eval/accuracy"} & last.keys()
    assert objective.metric(runs.job(*words, *agent).config) in last


def test_a_resume_notices_another_teacher(distill, other_model, tmp_path):
    teacher = shutil.copytree(other_model, tmp_path / "teacher")
    runs.here(tmp_path / "run", *distill, f"algo.teacher={teacher}", "train.steps=1")
    tiny.save(teacher, "qwen3", seed=2, num_hidden_layers=3)
    with pytest.raises(ConfigError, match=r"different run.*teacher"):
        runs.here(tmp_path / "run", *distill, f"algo.teacher={teacher}")


def test_rows_need_no_answer_and_preview_names_the_teacher(distill, other_model, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "abc"}])
    runs.call(preview, tmp_path / "run", *distill, f"data.train={rows}")
    shown = capsys.readouterr().out
    assert str(other_model) in shown and "<user>abc<eos><assistant>" in shown and "reward" not in shown


def test_a_teacher_that_cannot_read_the_student_s_ids_is_refused(distill, reward_model, tmp_path):
    renamed = tiny.save(tmp_path / "renamed")
    (renamed / "tokenizer.json").write_text((renamed / "tokenizer.json").read_text().replace('"a":', '"z":'))
    teachers = {
        renamed: "has another vocabulary than the policy",
        tiny.save(tmp_path / "fewer", vocab_size=tiny.VOCABULARY - 1): "the policy can draw 24 tokens",
        tiny.save(tmp_path / "short", max_position_embeddings=8): "has a context of 8 tokens",
        reward_model: "Give a causal LM",
    }
    for teacher, message in teachers.items():
        with pytest.raises(ConfigError, match=message):
            runs.here(tmp_path / "run", *distill, f"algo.teacher={teacher}")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("algo.teacher=null", "needs algo.teacher"),
        ("algo.reward_coef=2", "has no effect"),
        ("algo.dynamic_sampling=true", "has no effect"),
        ("algo.kl_coef=0.1", "has no effect"),
        ("reward.timeout_seconds=1", "has no effect"),
    ],
)
def test_keys_that_need_a_reward_or_a_reference_are_refused(word, message, distill):
    with pytest.raises(ConfigError, match=message):
        runs.job(*distill, word)
