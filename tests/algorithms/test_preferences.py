"""DPO, KTO and reward models against the same losses on stock transformers, and against TRL's trainers."""

import copy
import functools
import json
import math

import datasets
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import preferences, runs, tiny
from trainers.commands import evaluate, preview
from trainers.config.errors import ConfigError
from trainers.data.pack import Pack
from trainers.models.causal_lm import PackedLM

KTO = ["algo.beta=0.3", "algo.desirable_weight=0.7", "algo.undesirable_weight=1.6"]
LOSSES = {
    "sigmoid": ("dpo", [], functools.partial(preferences.dpo, kind="sigmoid", beta=0.1)),
    "ipo": (
        "dpo",
        ["algo.preference_loss=ipo", "algo.beta=0.4"],
        functools.partial(preferences.dpo, kind="ipo", beta=0.4),
    ),
    "simpo": (
        "dpo",
        ["algo.preference_loss=simpo", "algo.beta=2", "algo.simpo_gamma=0.7"],
        functools.partial(preferences.dpo, kind="simpo", beta=2, gamma=0.7),
    ),
    "kto": ("kto", KTO, functools.partial(preferences.kto, beta=0.3, good_weight=0.7, bad_weight=1.6)),
}


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-2, eps=1e-3, weight_decay=0)


def assert_trains_as(model, loss_of, folder):
    """Take the run's steps on the stock model. Its losses, gradients and evaluations must be the run's."""
    optimizer = adamw(model)
    before, *rows = runs.metrics(folder)
    assert before["eval/loss"] == pytest.approx(loss_of(model).item(), rel=1e-4)
    for row in rows:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert [row["loss"], row["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=5e-4)
    assert rows[-1]["eval/loss"] == pytest.approx(loss_of(model).item(), rel=5e-4)


def assert_has_weights(folder, state):
    saved = runs.weights(folder)
    torch.testing.assert_close(saved, {name: state[name] for name in saved}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_weights_equal_the_stock_models(name, on_preferences, model_folder, tmp_path):
    algo, words, loss = LOSSES[name]
    runs.here(tmp_path, *on_preferences[algo], *words)
    model, reference = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    assert_trains_as(model, functools.partial(loss, reference=reference), tmp_path)
    assert_has_weights(tmp_path, model.state_dict())
    assert [path.name for path in (tmp_path / "checkpoints/step-3").iterdir() if path.is_dir()] == ["actor"]


@pytest.mark.parametrize("family", ["mamba", "bloom_alibi"])
def test_a_pair_on_the_plain_path_trains_as_its_two_texts(family, on_preferences, tmp_path):
    path = tiny.save(tmp_path / "model", family)
    folder = runs.here(tmp_path / "run", *on_preferences["dpo"], f"model.path={path}", "train.steps=2")
    model, reference = (AutoModelForCausalLM.from_pretrained(path) for _ in range(2))
    assert_trains_as(model, functools.partial(LOSSES["sigmoid"][2], reference=reference), folder)


@pytest.mark.parametrize("name", ["sigmoid", "kto"])
def test_a_reference_of_its_own(name, on_preferences, model_folder, other_model, tmp_path):
    algo, words, loss = LOSSES[name]
    runs.here(tmp_path, *on_preferences[algo], *words, f"algo.reference_path={other_model}")
    reference = AutoModelForCausalLM.from_pretrained(other_model)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    assert_trains_as(model, functools.partial(loss, reference=reference), tmp_path)
    if name == "kto":  # Otherwise its clamp would hide a wrong pairing.
        assert any(row.get("preference/reference_point", 0) > 0.1 for row in runs.metrics(tmp_path))


def test_the_reference_has_the_adapter_that_training_starts_from(on_preferences, adapter, model_folder, tmp_path):
    runs.here(tmp_path, *on_preferences["dpo"], f"model.lora.init={adapter}")
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    assert_trains_as(model, functools.partial(LOSSES["sigmoid"][2], reference=copy.deepcopy(model)), tmp_path)
    assert_has_weights(tmp_path, peft.get_peft_model_state_dict(model))


def test_a_reward_model_trains_as_the_stock_classifier(on_preferences, reward_model, tmp_path):
    runs.here(tmp_path, *on_preferences["reward_model"], f"model.path={reward_model}", "algo.center_coef=0.05")
    classifier = AutoModelForSequenceClassification.from_pretrained(reward_model)
    assert_trains_as(classifier, functools.partial(preferences.bradley_terry, center=0.05), tmp_path)


def trl_trainer(name, model_folder, reward_model, settings):
    from trl.experimental import cpo

    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"  # With the EOS as its pad, TRL's reward model would read the token before it.
    pairs = datasets.Dataset.from_list(preferences.PAIRS)
    if name == "reward_model":
        model = AutoModelForSequenceClassification.from_pretrained(reward_model)
        config = trl.RewardConfig(center_rewards_coefficient=0.05, **settings)
        rows = pairs.add_column("margin", preferences.MARGINS)
        return trl.RewardTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    model, reference = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    if name == "kto":
        config = trl.KTOConfig(beta=0.3, desirable_weight=0.7, undesirable_weight=1.6, **settings)
        rows = datasets.Dataset.from_list(preferences.LABELLED)
        return trl.KTOTrainer(model, reference, config, train_dataset=rows, processing_class=tokenizer)
    if name == "simpo":
        config = cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.7, **settings)
        return cpo.CPOTrainer(model, config, train_dataset=pairs, processing_class=tokenizer)
    config = trl.DPOConfig(loss_type=[name], beta=0.1 if name == "sigmoid" else 0.4, **settings)
    return trl.DPOTrainer(model, reference, config, train_dataset=pairs, processing_class=tokenizer)


@pytest.mark.parametrize("name", [*LOSSES, "reward_model"])
def test_losses_and_weights_equal_trls(name, on_preferences, model_folder, reward_model, tmp_path):
    algo, words, _ = LOSSES.get(name, (name, [f"model.path={reward_model}", "algo.center_coef=0.05"], None))
    if name == "kto":  # TRL shuffles the rows once, and their order decides which are mismatched.
        rows = datasets.Dataset.from_list(preferences.LABELLED).shuffle(seed=42)
        words = [*words, f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"]
    folder = runs.here(tmp_path / "ours", *on_preferences[algo], *words)
    settings = {"max_steps": 3, "per_device_train_batch_size": 5, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    settings |= {"lr_scheduler_type": "constant", "bf16": False, "use_cpu": True, "gradient_checkpointing": False}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "output_dir": str(tmp_path / "trl")}
    trainer = trl_trainer(name, model_folder, reward_model, settings)
    trainer.train()

    for ours, theirs in zip(runs.metrics(folder)[1:], trainer.state.log_history[:3], strict=True):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-3)
    if name != "reward_model":  # Its export has one more row, for a pad token.
        assert_has_weights(folder, trainer.model.state_dict())


def test_the_metrics_are_those_of_the_trained_model(on_preferences, model_folder, tmp_path):
    first, *_, last = runs.metrics(runs.here(tmp_path, *on_preferences["dpo"], "train.steps=1", "optim.lr=1e-3"))
    assert [first["eval/loss"], first["eval/accuracy"], first["eval/margin"]] == pytest.approx([math.log(2), 0.5, 0])
    models = [AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "final", model_folder)]
    with torch.no_grad():
        ratios = [[preferences.log_ratio(*models, row[0], side)[0] for side in row[1:]] for row in preferences.TRIPLES]
    chosen, rejected = 0.1 * torch.tensor(ratios).T
    wanted = [chosen.mean(), rejected.mean(), (chosen - rejected).mean(), (chosen > rejected).float().mean()]
    names = ["chosen_reward", "rejected_reward", "margin", "accuracy"]
    assert [last[f"eval/{name}"] for name in names] == pytest.approx(list(map(float, wanted)), abs=1e-5)


def test_a_pair_pays_for_its_prompt_once_whatever_the_budget(on_preferences, tmp_path, monkeypatch):
    packs = []
    forward = PackedLM.forward
    monkeypatch.setattr(PackedLM, "forward", lambda self, pack: packs.append(pack) or forward(self, pack))
    runs.here(tmp_path, *on_preferences["dpo"], "train.steps=1", "train.micro_tokens=1", "data.eval=null")
    of_pairs = [pack for pack in packs if isinstance(pack, Pack) and len(pack.samples) == 2 * len(pack.units)]
    # The template adds three tokens to a prompt. No response's last token is read, nor a start that both share.
    assert {len(pack.tree.tokens) for pack in of_pairs} == {7 + 1 + 6, 9 + 2 + 1, 6 + 8, 7 + 1 + 3, 7 + 7}


EXPORTS = {
    "tied": ("llama", []),
    "untied": ("qwen3", []),
    "absolute positions": ("gpt2", []),
    "the plain path": ("bloom_alibi", []),
    "experts": ("qwen3_moe", []),
    "LoRA": ("llama", ["model.lora.rank=2"]),
    "LoRA with embeddings": ("qwen3", ["model.lora.rank=2", "model.lora.train_embeddings=true"]),
    "no template": ("llama", ["data.chat_template=none"]),
}


@pytest.mark.parametrize("case", EXPORTS)
def test_the_stock_class_gives_our_scores_alone_and_in_a_padded_batch(case, on_preferences, tmp_path):
    """The tiny models' pad is their EOS, with which every text ends."""
    family, words = EXPORTS[case]
    rows = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in preferences.TRIPLES]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    words = [*words, f"model.path={tiny.save(tmp_path / 'model', family)}", f"data.train={data}", f"data.eval={data}"]
    folder = runs.here(tmp_path / "run", *on_preferences["reward_model"], *words)

    classifier, report = AutoModelForSequenceClassification.from_pretrained(folder / "final", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(folder / "final")
    last = runs.metrics(folder)[-1]
    assert last["eval/margin"] > 0.01
    for side in ("chosen", "rejected"):
        chats = [preferences.said("user", row["prompt"]) + preferences.said("assistant", row[side]) for row in rows]
        together = classifier(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits
        alone = [classifier(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats]
        torch.testing.assert_close(together, torch.cat(alone))
        assert together.mean().item() == pytest.approx(last[f"eval/{side}_reward"], abs=1e-4)


@pytest.mark.parametrize("words", [[], ["data.chat_template=none"]], ids=str)
def test_ppo_reads_a_trained_reward_model_as_it_was_trained(words, on_preferences, common, tmp_path):
    rows = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in preferences.TRIPLES]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    final = runs.here(tmp_path / "rm", *on_preferences["reward_model"], f"data.train={data}", "data.eval=null", *words)
    final /= "final"
    sampling = ["rollout.samples=2", "rollout.max_new_tokens=6", "rollout.dump=true", "train.steps=1"]
    scored = ["algo=ppo", "reward=model", f"reward.path={final}", f"algo.critic_path={final}"]
    (samples,) = runs.rollouts(runs.here(tmp_path / "ppo", *common, *sampling, *scored))

    classifier = AutoModelForSequenceClassification.from_pretrained(final)
    form = "{prompt}{response}<eos>" if words else "<user>{prompt}<eos><assistant>{response}<eos>"
    plain = [sample for sample in samples if "<" not in sample["response"]]
    assert plain
    for sample in plain:
        ids = torch.tensor([tiny.tokenizer().encode(form.format(**sample))])
        assert sample["score"] == pytest.approx(classifier(input_ids=ids).logits.item(), abs=1e-5)


@pytest.mark.parametrize("algo", ["dpo", "kto", "reward_model"])
@pytest.mark.parametrize("words", [[], ["model.lora.rank=2"]], ids=str)
def test_a_resume_continues_exactly(algo, words, on_preferences, tmp_path):
    runs.assert_resumes(tmp_path, *on_preferences[algo], *words, "train.batch_size=2", "data.shuffle=true")


@pytest.mark.parametrize("algo", ["dpo", "kto", "reward_model"])
def test_evaluate_gives_the_run_s_last_figures(algo, on_preferences, model_folder, tmp_path):
    words = on_preferences[algo]
    run = runs.here(tmp_path / "run", *words)
    wanted = {name: value for name, value in runs.metrics(run)[-1].items() if name.startswith("eval/")}
    reference = [] if algo == "reward_model" else [f"algo.reference_path={model_folder}"]
    ways = [[f"eval.checkpoint={run}/checkpoints/step-3"], [f"model.path={run}/final", *reference]]
    for number, way in enumerate(ways):
        (row,) = runs.metrics(runs.call(evaluate, tmp_path / str(number), *words, *way))
        assert row == pytest.approx(wanted | {"step": 0}, abs=1e-5)
    if reference:
        with pytest.raises(ConfigError, match="the two are the same"):
            runs.call(evaluate, tmp_path / "own", *words, f"model.path={run}/final")


def test_evaluate_scores_a_checkpoint_with_its_run_s_reference_and_loss(on_preferences, other_model, tmp_path):
    own = [f"algo.reference_path={other_model}", "algo.beta=0.5", "algo.preference_loss=ipo"]
    run = runs.here(tmp_path / "run", *on_preferences["dpo"], *own)
    scored = runs.call(evaluate, tmp_path / "eval", *on_preferences["dpo"], f"eval.checkpoint={run}/checkpoints/step-3")
    assert runs.metrics(scored)[0]["eval/loss"] == pytest.approx(runs.metrics(run)[-1]["eval/loss"], rel=1e-4)


def test_a_reference_that_the_mesh_does_not_divide_or_that_is_an_adapter_is_refused(
    on_preferences, other_model, adapter, tmp_path
):
    with pytest.raises(ConfigError, match=r"engine\.pp=2 does not divide the reference's 3 layers"):
        words = [f"algo.reference_path={other_model}", "engine=mesh", "engine.pp=2", "hw.devices=2"]
        runs.call(preview, tmp_path, *on_preferences["dpo"], *words)
    with pytest.raises(ConfigError, match=r"is an adapter\. Give its final/merged/"):
        runs.here(tmp_path, *on_preferences["dpo"], f"algo.reference_path={adapter}")


def test_flawed_rows_are_reported_by_line_and_count_in_no_mean(on_preferences, tmp_path, caplog):
    flawed = [
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"prompt": "a", "chosen": " ", "rejected": "b"},
        {"prompt": "a" * 30, "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b" * 30 + "c", "rejected": "b" * 30 + "d"},
    ]
    path = tiny.write_rows(tmp_path / "rows.jsonl", preferences.PAIRS + flawed)
    words = [*on_preferences["dpo"], "data.max_length=20"]
    dirty = runs.here(tmp_path / "dirty", *words, f"data.train={path}", f"data.eval={path}", "train.batch_size=9")
    assert f"1 of 9 rows of data.train are left out, since both sides are equal: {path}, line 6." in caplog.text
    assert f"since a response is empty: {path}, line 7." in caplog.text
    assert f"to train on: {path}, line 8; {path}, line 9." in caplog.text

    clean = runs.here(tmp_path / "clean", *words)
    assert_has_weights(dirty, runs.weights(clean))
    assert runs.metrics(dirty)[-1]["eval/loss"] == pytest.approx(runs.metrics(clean)[-1]["eval/loss"], rel=1e-4)
    assert runs.metrics(dirty)[-1]["data/rows_without_target"] == 4

    only_flawed = tiny.write_rows(tmp_path / "flawed.jsonl", flawed[:1])
    with pytest.raises(ConfigError, match=r"No row of data.train can be used. In .*line 1, both sides are equal"):
        runs.here(tmp_path / "none", *words, f"data.train={only_flawed}")


def test_kto_takes_each_pair_as_a_good_and_a_bad_row(on_preferences, tmp_path, capsys):
    pairs = [word for word in on_preferences["dpo"] if word.startswith("data.")]
    folder = runs.here(tmp_path, *on_preferences["kto"], *pairs, "optim.lr=1e-3")
    assert "5 good x 1, 5 bad x 1" in capsys.readouterr().out
    last = runs.metrics(folder)[-1]
    assert last["eval/chosen_reward"] > 0 > last["eval/rejected_reward"]


def test_kto_warns_of_labels_that_weigh_unequally(on_preferences, tmp_path, caplog):
    rows = [row | {"label": index > 0} for index, row in enumerate(preferences.LABELLED)]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    runs.call(preview, tmp_path / "run", *on_preferences["kto"], f"data.train={path}")
    assert "4 good responses and 1 bad ones. With algo.undesirable_weight=4" in caplog.text


@pytest.mark.parametrize(
    ("algo", "shown"),
    [
        ("dpo", "line 1, rejected: 14 tokens, 7 trained\n<user>1+1?<eos><assistant>⟦11 abc<eos>⟧"),
        ("kto", "line 2, bad: 12 tokens, 3 trained\n<user>12+30?<eos><assistant>⟦43<eos>⟧"),
        ("reward_model", "line 1, chosen: 9 tokens, 1 trained\n<user>1+1?<eos><assistant>2⟦<eos>⟧"),
    ],
)
def test_preview_shows_each_response(algo, shown, on_preferences, tmp_path, capsys):
    runs.call(preview, tmp_path, *on_preferences[algo])
    assert shown in capsys.readouterr().out


def test_the_report_draws_the_preferences(on_preferences, tmp_path):
    page = (runs.here(tmp_path, *on_preferences["dpo"]) / "report.html").read_text()
    assert all(name in page for name in ("preference/accuracy", "preference/margin", "eval/margin"))
    assert json.loads((tmp_path / "final/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("algo", "words", "message"),
    [
        ("dpo", ["algo.loss_aggregation=seq-mean-token-sum"], "has no effect under algo=dpo"),
        ("dpo", ["algo.simpo_gamma=1"], "has no effect without algo.preference_loss=simpo"),
        ("dpo", ["algo.preference_loss=simpo", "algo.reference_path=x"], "algo.reference_path has no effect"),
        ("dpo", ["data.answer_key=chosen"], "has no effect under algo=dpo"),
        ("dpo", ["data.max_length=4000"], "exceeds the model's context"),
        ("kto", ["algo.preference_loss=ipo"], "has no effect under algo=kto"),
        ("kto", ["train.batch_size=1"], "KTO compares a batch's rows"),
        ("reward_model", ["algo.beta=1"], "has no effect under algo=reward_model"),
        ("reward_model", ["model.lora.rank=2", "model.lora.merge=true"], "always merged"),
        ("reward_model", ["engine=mesh", "engine.tp=2"], "serve only SFT, pretraining, DPO and KTO"),
    ],
)
def test_what_cannot_work_is_refused(algo, words, message, on_preferences, tmp_path):
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path, *on_preferences[algo], *words)


def test_a_family_without_a_classifier_and_the_embedded_task_are_refused(on_preferences, tmp_path):
    path = tiny.save(tmp_path / "model", "mamba")
    with pytest.raises(ConfigError, match="no classifier for a mamba"):
        runs.here(tmp_path / "run", *on_preferences["reward_model"], f"model.path={path}")
    with pytest.raises(ConfigError, match="the embedded task has none"):
        runs.job("algo=dpo")
