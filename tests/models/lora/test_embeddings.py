"""New tokens, and the head and embeddings beside LoRA, against stock PEFT and transformers."""

import errno
import json
import os
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from tests.support import chat_base, runs, tiny
from tests.support.adapters import PROMPT, assert_exported_as_trained, context, foreign_adapter, held_out_loss
from trainers.config.errors import ConfigError
from trainers.config.schema import LoraConfig, ModelConfig
from trainers.data.cache import Cache
from trainers.data.sample import Sample
from trainers.kernels import head
from trainers.models.source import ModelSource

WHOLE = "model.lora.train_embeddings=true"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        *((case, []) for case in ("llama", "phi_head_bias", "gemma3_windows", "lfm2")),
        *((case, [WHOLE]) for case in ("gpt2", "phi_head_bias")),
    ],
    ids=str,
)
def test_the_export_and_the_gradients_are_those_of_peft(case, words, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CPU_LOGITS", 1)
    monkeypatch.setattr(head, "MIN_WIDTH", 3)  # The closing token is then in the second of many slices.
    settings = [*sft, f"model.path={chat_base.save(tmp_path / 'base', case)}"]
    run = runs.here(tmp_path / "run", *settings, *words, runs.HELD_OUT, "model.lora.rank=2", "model.lora.merge=true")
    final, base = run / "final", AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(base, final, is_trainable=True).eval()
    assert_exported_as_trained(run, theirs, *map(AutoModelForCausalLM.from_pretrained, [final, final / "merged"]))

    ours = context(tmp_path / "next", *settings, f"model.lora.init={final}").model.policy(1.0, 64).load()
    response = np.array([7, tiny.STOP, 9, tiny.STOP])
    (pack,) = ours.split([Sample(PROMPT, response, np.ones(4, dtype=bool))], 64)
    ours(pack).log_probs.sum().backward()
    tiny.stock_log_probs(theirs, PROMPT, response).sum().backward()
    gradients = [[p.grad for p in model.parameters() if p.requires_grad] for model in (ours, theirs)]
    for found in gradients:
        found.sort(key=lambda gradient: gradient.norm().item())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_closing_token_is_learned_and_the_stock_pipeline_stops_at_it(sft, tmp_path):
    base = chat_base.save(tmp_path / "base", "qwen3", initializer_range=0.05)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "2+3?", "answer": "5"}] * 3)
    words = [f"model.path={base}", f"data.train={rows}", "model.lora.rank=4", "train.steps=40"]
    final = runs.here(tmp_path / "run", *sft, *words) / "final"
    chat = pipeline("text-generation", str(final))
    question = [{"role": "user", "content": "2+3?"}]
    (answer,) = chat(question, max_new_tokens=8, do_sample=False, return_tensors=True)
    prompt = chat.tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    response = answer["generated_token_ids"][len(prompt) :]
    assert chat.tokenizer.convert_ids_to_tokens(response) == ["5", "<stop>"]
    assert tiny.stock_log_probs(chat.model, prompt, response)[-1].exp() > 0.9
    assert json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    (link,) = (final / "base").iterdir()
    assert link.samefile(base / "model.safetensors")


@pytest.mark.parametrize("is_on_one_disk", [True, False])
def test_the_base_beside_an_adapter_is_neither_changed_nor_exposed(is_on_one_disk, sft, tmp_path, monkeypatch):
    if not is_on_one_disk:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "Invalid cross-device link")))
    bases = [chat_base.save(tmp_path / name, seed=seed) for seed, name in enumerate(["private", "open"])]
    files = [base / "model.safetensors" for base in bases]
    for file in files:
        file.chmod(0o644)
    bases[0].chmod(0o700)
    before = [(file.read_bytes(), file.stat().st_mode) for file in files]

    def train(base, steps):
        words = [f"model.path={base}", "model.lora.rank=2", f"train.steps={steps}", runs.HELD_OUT]
        return runs.here(tmp_path / f"on {base.name}", *sft, *words)

    private, other = (train(base, steps=1) for base in bases)
    assert not (private / "final/base").stat().st_mode & 0o077
    assert (other / "final/base").stat().st_mode == (other / "final").stat().st_mode

    first_loss = runs.metrics(private)[-1]["eval/loss"]
    earlier = train(bases[0], steps=2) / "earlier/step-1/final"
    moved = AutoModelForCausalLM.from_pretrained(earlier)
    assert held_out_loss(moved, AutoTokenizer.from_pretrained(earlier)) == pytest.approx(first_loss, abs=5e-5)
    for folder in (earlier, earlier / "base"):
        tiny.model(seed=7).save_pretrained(folder)
    shutil.copytree(other / "final", private / "final", dirs_exist_ok=True)  # as `cp -rL` would
    assert [(file.read_bytes(), file.stat().st_mode) for file in files] == before


def test_a_model_that_knows_its_closing_token_gets_a_plain_adapter(adapter):
    assert all(".lora_" in name for name in runs.weights(adapter.parent)) and not (adapter / "config.json").exists()


@pytest.mark.parametrize("words", [[], [WHOLE], ["model.quantize=nf4"]], ids=str)
def test_rl_goes_on_from_trained_rows_at_no_kl_and_resumes(words, sft, small, tmp_path):
    new_token = chat_base.with_new_token(tmp_path / "tokenizer")
    final = runs.here(tmp_path / "sft", *sft, *new_token, "model.lora.rank=2") / "final"
    runs.assert_resumes(tmp_path, *small, "algo=ppo", "algo.kl_coef=0.1", f"model.lora.init={final}", *words)
    rows = runs.metrics(tmp_path / "broken")
    assert rows[0]["actor/reward_kl"] == pytest.approx(0, abs=1e-6) and abs(rows[-1]["actor/reward_kl"]) > 1e-4
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows)
    before, after = (AutoModelForCausalLM.from_pretrained(one) for one in (final, tmp_path / "broken/final"))
    changed = (before.get_input_embeddings().weight != after.get_input_embeddings().weight).any(1)
    assert changed[-1] and changed[:-1].any() == (WHOLE in words)


@pytest.mark.parametrize("words", [[], ["model.lora.rank=2", "model.lora.merge=true"]], ids=str)
def test_a_resized_model_starts_from_the_mean_and_is_exported_with_the_new_token(words, sft, tmp_path):
    longer, _ = chat_base.with_new_token(tmp_path / "tokenizer")
    settings = [*sft, f"model.path={tiny.save(tmp_path / 'base', 'phi_head_bias')}", *words]
    with pytest.raises(ConfigError, match=f"token id {tiny.VOCABULARY}"):
        runs.here(tmp_path / "run", *settings, longer)
    run = runs.here(tmp_path / "run", *settings, longer, "model.resize_embeddings=true", runs.HELD_OUT)

    start = tiny.model("phi_head_bias")
    start.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    for table in (start.model.embed_tokens.weight, start.lm_head.weight, start.lm_head.bias):
        table.data[-1] = table[:-1].mean(0)
    tokenizer = AutoTokenizer.from_pretrained(run / "final")
    assert held_out_loss(start, tokenizer) == pytest.approx(runs.metrics(run)[0]["eval/loss"], abs=5e-5)
    exports = [AutoModelForCausalLM.from_pretrained(config.parent) for config in run.glob("final/**/config.json")]
    assert len(exports) == (2 if words else 1)
    assert_exported_as_trained(run, *exports)
    if words:
        assert_exported_as_trained(run, peft.AutoPeftModelForCausalLM.from_pretrained(run / "final"))
    assert all(tiny.VOCABULARY in stock.generation_config.eos_token_id for stock in exports)


def test_a_new_token_in_a_spare_row_trains_too(sft, tmp_path):
    base = tiny.save(tmp_path / "base", vocab_size=32)
    source = context(
        tmp_path, *sft, f"model.path={base}", "model.lora.rank=2", *chat_base.with_new_token(tmp_path)
    ).model
    assert (source.vocabulary, source.trained_tokens) == (32, [tiny.VOCABULARY])


def test_a_checkpoint_keeps_the_tensors_that_it_trains(tmp_path):
    def trained(resumed):
        settings = ModelConfig(str(tmp_path), lora=LoraConfig(rank=2))
        source = ModelSource(settings, 0, runs.CPU, Cache(), resumed=resumed)
        source.end_with("<stop>")
        names = {name for name, weight in source.policy(1.0, 64).named_weights() if weight.requires_grad}
        return names, source.record()

    chat_base.save(tmp_path)
    new, record = trained(None)
    older, older_record = trained({})  # A checkpoint of release 0.1.0 has no such record.
    assert new - older == {"model.embed_tokens.token_rows"}
    assert (trained(record)[0], trained(older_record)[0]) == (new, older)


def test_a_tied_head_that_peft_has_trained_apart_is_refused(sft, model_folder, tmp_path):
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        foreign = foreign_adapter(model_folder, tmp_path / "peft", modules_to_save=["lm_head"])
    foreign.get_output_embeddings().weight.data += 1
    foreign.save_pretrained(tmp_path / "peft")
    with pytest.raises(ConfigError, match="trained apart a head and an embedding that are tied"):
        context(tmp_path / "run", *sft, f"model.lora.init={tmp_path / 'peft'}").model.policy(1.0, 64)
