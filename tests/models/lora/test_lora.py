import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.support import runs, tiny
from tests.support.adapters import PROMPT, RESPONSE, context, edit_config, foreign_adapter
from trainers.algorithms.ppo import PPO
from trainers.checkpoint.tensor_files import TensorReader
from trainers.config.errors import ConfigError
from trainers.data.sample import Sample
from trainers.distributed.peers import Peers
from trainers.engines.ddp import DDPEngine
from trainers.models.causal_lm import PackedLM
from trainers.models.lora import layers as lora
from trainers.models.lora import merging
from trainers.rollout.base import Request, Sampling
from trainers.rollout.builtin import BuiltinSampler


def log_probs(model):
    (pack,) = model.split([Sample(PROMPT, RESPONSE, np.ones(8, dtype=bool))], 64)
    return model(pack).log_probs.detach()


def stock_log_probs(stock):
    return tiny.stock_log_probs(stock, PROMPT, RESPONSE).detach()


@pytest.mark.parametrize(
    "case", ["llama", "gpt2", "qwen3_moe", "qwen2_moe_window_in_mask", "phimoe_window_in_mask", "llama4_chunks", "lfm2"]
)
def test_the_export_loads_in_peft_and_merged_as_it_was_trained(case, small, tmp_path):
    base = tiny.save(tmp_path / "base", case)
    settings = [*small, f"model.path={base}", "algo=grpo"]
    runs.here(tmp_path, *settings, "model.lora.rank=4", "model.lora.merge=true")
    assert all(row["rollout/logprob_gap"] < 1e-5 for row in runs.metrics(tmp_path))
    source = context(tmp_path / "next", *settings, f"model.lora.init={tmp_path / 'final'}").model
    ours = log_probs(source.policy(1.0, 64).load())
    assert (ours - stock_log_probs(tiny.model(case))).abs().max() > 0.01
    for loaded in (
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "final"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "final"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "final" / "merged"),
    ):
        torch.testing.assert_close(stock_log_probs(loaded), ours, atol=5e-5, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "final" / "merged").chat_template
    saved = {name for path in tmp_path.glob("checkpoints/*/actor/weight-*") for name in load_file(path)}
    assert saved and all(".lora_" in name for name in saved)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"up_proj": 9}},
        {"layers_to_transform": [1], "init_lora_weights": "gaussian"},
        {"trainable_token_indices": [13, 6]},
    ],
    ids=str,
)
def test_a_peft_folder_gives_pefts_log_probs(settings, sft, model_folder, tmp_path):
    expected = stock_log_probs(foreign_adapter(model_folder, tmp_path / "peft", **settings))
    model = context(tmp_path, *sft, f"model.lora.init={tmp_path / 'peft'}").model.policy(1.0, 64).load()
    assert type(model) is PackedLM
    torch.testing.assert_close(log_probs(model), expected, atol=5e-5, rtol=0)
    # PEFT saves every adapter as frozen, and it must not come back so.
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["inference_mode"]
    for name, parameter in model.named_weights():
        assert parameter.requires_grad == (".lora_" in name or "token_rows" in name)


def test_a_bare_file_gives_its_rank_and_targets(sft, adapter, model_folder, tmp_path):
    def loaded(*overrides):
        return log_probs(context(tmp_path, *sft, *overrides).model.policy(1.0, 64).load())

    foreign, bare = foreign_adapter(model_folder, tmp_path / "peft"), tmp_path / "bare.safetensors"
    save_file({name: tensor for name, tensor in foreign.state_dict().items() if ".lora_" in name}, bare)
    torch.testing.assert_close(loaded(f"model.lora.init={bare}", "model.lora.alpha=5"), stock_log_probs(foreign))
    shutil.copy(adapter / "adapter_model.safetensors", ours := tmp_path / "ours.safetensors")
    assert torch.equal(loaded(f"model.lora.init={ours}"), loaded(f"model.lora.init={adapter}"))
    with pytest.raises(ConfigError, match=r"does not record its alpha. Set model.lora.alpha"):
        loaded(f"model.lora.init={bare}")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rl_from_an_adapter_starts_at_no_kl_and_keeps_its_reference_over_a_resume(precision, small, adapter, tmp_path):
    runs.assert_resumes(tmp_path, *small, "algo=grpo", f"model.lora.init={adapter}", f"train.precision={precision}")
    kls = [row["actor/kl_loss"] for row in runs.metrics(tmp_path / "broken")]
    assert kls[0] == 0 and min(kls[1:]) > 0


@pytest.mark.parametrize("overrides", [[], ["model.quantize=nf4"]], ids=str)
def test_all_roles_share_one_base_which_sampling_never_touches(overrides, small, adapter, tmp_path):
    built = context(tmp_path, *small, "algo=ppo", f"model.lora.init={adapter}", "train.precision=bf16", *overrides)
    algorithm, models = PPO(built), {}
    algorithm.close()
    engine = DDPEngine(built.config, runs.CPU, Peers(), algorithm.roles())
    for role in ("actor", "reference", "critic"):
        with engine.whole_model(role) as model:
            models[role] = dict(model.named_weights())
    for name in models["actor"]:
        assert len({weights[name].data_ptr() for weights in models.values()}) == (3 if ".lora_" in name else 1)

    before, calls = {name: parameter.clone() for name, parameter in models["actor"].items()}, []
    with engine.whole_model("actor") as model:
        for layer in lora.adapted_layers(model.hf_model).values():
            layer.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
        for _ in range(3):
            with BuiltinSampler(built.config, runs.CPU).serve(model, lambda: None) as generate:
                assert list(generate([Request(PROMPT, (0,))], Sampling(2, 5, frozenset())))
        assert not calls
        assert all(torch.equal(parameter, before[name]) for name, parameter in model.named_weights())
        log_probs(model)
        assert calls


def test_without_room_to_merge_it_samples_unmerged_with_a_notice(sft, adapter, tmp_path, caplog):
    model = context(tmp_path, *sft, f"model.lora.init={adapter}").model.policy(1.0, 64).load()
    with merging.merged(model.hf_model, free_bytes=100):
        assert lora.adapted_layers(model.hf_model) and "no room" in caplog.text


def test_qlora_equals_the_stock_4bit_model_and_learns(sft, small, adapter, model_folder, tmp_path):
    quantized = [f"model.lora.init={adapter}", "model.quantize=nf4"]
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    stock = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=settings, device_map="cpu")
    stock = peft.PeftModel.from_pretrained(stock, adapter).train()  # in eval mode it takes a coarser kernel
    model = context(tmp_path, *sft, *quantized).model.policy(1.0, 64).load()
    assert type(model) is PackedLM and model.hf_model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    torch.testing.assert_close(log_probs(model), stock_log_probs(stock), atol=5e-5, rtol=0)

    rows = runs.metrics(runs.here(tmp_path / "sft", *sft, *quantized, "train.steps=20", "train.precision=bf16"))
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]
    rows = runs.metrics(runs.here(tmp_path / "rl", *small, *quantized, "algo=ppo", "model.lora.merge=true"))
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows)
    assert TensorReader(tmp_path / "rl/checkpoints/step-3/critic")("value_head.weight")["weight"].any()


def test_targets_choose_the_layers(sft, tmp_path):
    runs.here(tmp_path, *sft, "model.lora.rank=2", "model.lora.alpha=3", "model.lora.targets=[q_proj,v_proj]")
    config = json.loads((tmp_path / "final/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (2, 3, ["q_proj", "v_proj"])
    assert len(runs.weights(tmp_path)) == 2 * 2 * 2


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"hidden_size": 64}, "is .* where this model needs"),
        ({"case": "gpt2"}, "no linear layer"),
        ({"seed": 1}, "same shape"),
    ],
)
def test_an_adapter_for_another_base_is_refused(base, message, sft, adapter, tmp_path):
    with pytest.raises(ConfigError, match=f"for another base model.*{message}.*It was trained on"):
        runs.here(tmp_path, *sft, f"model.path={tiny.save(tmp_path / 'other', **base)}", f"model.lora.init={adapter}")


def test_another_tools_adapter_is_refused_on_another_base_and_taken_on_a_copy_of_its_own(sft, model_folder, tmp_path):
    def built(base, *words):
        words = [*sft, f"model.path={base}", f"model.lora.init={tmp_path / 'peft'}", *words]
        return context(tmp_path / "run", *words).model.policy(1.0, 64)

    own = shutil.copytree(model_folder, tmp_path / "a" / "base")
    foreign_adapter(own, tmp_path / "peft")
    other = tiny.save(tmp_path / "b" / "base", seed=1)
    built(model_folder)
    with pytest.raises(ConfigError, match=r"same shape, but other weights.*model.lora.trust_base=true"):
        built(other)
    built(other, "model.lora.trust_base=true")

    (tmp_path / "a").rename(tmp_path / "moved")  # Now only the names can tell.
    built(tmp_path / "moved" / "base")
    with pytest.raises(ConfigError, match="has another name, and the two could not be compared"):
        built(model_folder)


def test_an_adapter_brings_its_base_unless_a_model_is_chosen(sft, adapter, model_folder, tmp_path):
    def path_of(*words):
        return runs.job(*sft[1:], *words).config.model.path

    bare = shutil.copy(adapter / "adapter_model.safetensors", tmp_path / "bare.safetensors")
    assert path_of(f"model.lora.init={adapter}") == path_of(f"model.lora.init={bare}") == str(model_folder)
    assert path_of(f"model.lora.init={adapter}", "model.path=/models/other") == "/models/other"
    assert path_of(f"model.lora.init={adapter}", "model=qwen3_8b") == "Qwen/Qwen3-8B"
    assert "SmolLM2" in path_of(f"model.lora.init={adapter}", "model=smollm2_135m")


def test_an_adapter_keeps_the_overrides_that_it_was_trained_with(sft, model_folder, tmp_path):
    words = ["model.lora.rank=2", "model.config.rope_parameters.rope_theta=3.0"]
    final = runs.here(tmp_path / "first", *sft, *words) / "final"
    base = AutoModelForCausalLM.from_pretrained(model_folder, rope_parameters={"rope_type": "default", "rope_theta": 3})
    expected = stock_log_probs(peft.PeftModel.from_pretrained(base, final))
    for init in (final, final / "adapter_model.safetensors"):
        model = context(tmp_path / "second", *sft, f"model.lora.init={init}").model.policy(1.0, 64).load()
        torch.testing.assert_close(log_probs(model), expected, atol=5e-5, rtol=0)
    torch.testing.assert_close(stock_log_probs(AutoModelForCausalLM.from_pretrained(final)), expected)

    second = runs.here(tmp_path / "second", *sft, f"model.lora.init={final}", "model.lora.merge=true") / "final"
    for folder in (second, second / "merged"):
        assert json.loads((folder / "config.json").read_text())["rope_parameters"]["rope_theta"] == 3
    with pytest.raises(ConfigError, match="is an adapter"):
        context(tmp_path / "third", *sft, f"model.path={final}").model.fetch()


def test_what_is_not_plain_lora_is_refused_for_its_true_reason(sft, model_folder, tmp_path):
    def opened(*words):
        return context(tmp_path / "run", *sft, f"model.lora.init={tmp_path / 'peft'}", *words).model

    foreign_adapter(model_folder, tmp_path / "peft", lora_dropout=0.05)
    assert "its dropout of 0.05 is off" in opened().describe()
    plain = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    for key, value in [
        ("init_lora_weights", "astra"),
        ("init_lora_weights", "pissa_niter_4"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("peft_type", "ADALORA"),
        ("option_of_a_later_peft", 1),
    ]:
        edit_config(tmp_path / "peft", **plain | {key: value})
        with pytest.raises(ConfigError, match=f"has {key}=.*only plain LoRA"):
            opened()

    mixture = tiny.save(tmp_path / "mixture", "qwen3_moe")
    foreign_adapter(mixture, tmp_path / "peft", target_modules="all-linear")
    with pytest.raises(ConfigError, match="a mixture's experts and router"):
        opened(f"model.path={mixture}")
    edit_config(tmp_path / "peft", target_parameters=None)  # as a bare file would come
    with pytest.raises(ConfigError, match="a router or a mixture's fused experts"):
        opened(f"model.path={mixture}").policy(1.0, 64)


def test_other_mistakes(sft, adapter, model_folder, tmp_path):
    foreign_adapter(model_folder, tmp_path / "dora", use_dora=True)
    for overrides, message in [
        (["model.lora.rank=2", "model.lora.targets=[q_proj,query]"], "`query` matches no linear layer"),
        ([f"model.lora.init={adapter}", "model.lora.rank=16"], "has rank 4"),
        ([f"model.lora.init={model_folder}"], "Give a PEFT folder"),
        ([f"model.lora.init={model_folder / 'model.safetensors'}"], "no LoRA weight"),
        ([f"model.lora.init={tmp_path / 'dora'}"], "use_dora=true"),
        ([f"model.path={adapter}"], "is an adapter"),
        ([f"model.lora.init={adapter.parent}"], "is a run's folder"),
        ([f"model.path={tiny.save(tmp_path / 'mamba', 'mamba')}", "model.lora.rank=2"], "with model.lora.targets"),
    ]:
        with pytest.raises(ConfigError, match=message):
            runs.here(tmp_path, *sft, *overrides)


def test_an_adapter_is_not_applied_to_its_own_merged_model(sft, tmp_path):
    final = runs.here(tmp_path / "a", *sft, "model.lora.rank=2", "model.lora.merge=true") / "final"
    with pytest.raises(ConfigError, match="same shape, but other weights"):
        runs.here(tmp_path / "b", *sft, f"model.path={final / 'merged'}", f"model.lora.init={final}")


def test_merging_in_bf16_keeps_changes_below_half_a_step(sft, tmp_path):
    stock = (
        context(tmp_path, *sft, "model.lora.rank=1", "model.lora.alpha=1")
        .model.policy(1.0, 64)
        .load()
        .hf_model.bfloat16()
    )
    layer = stock.model.layers[0].mlp.up_proj
    torch.nn.init.ones_(layer.base_layer.weight)
    torch.nn.init.ones_(layer.lora_A["default"].weight)
    torch.nn.init.constant_(layer.lora_B["default"].weight, 2**-9)  # a quarter of the step above 1
    with merging.merged(stock, free_bytes=2**40):
        assert (stock.model.layers[0].mlp.up_proj.weight.float() - 1).mean().item() == pytest.approx(2**-9, rel=0.15)


def test_a_new_adapter_depends_on_the_seed_and_on_nothing_drawn_before_it(sft, tmp_path, monkeypatch):
    def first_matrix(*words):
        model = context(tmp_path, *sft, "model.lora.rank=2", *words).model.policy(1.0, 64)
        return next(weight for name, weight in model.named_weights() if "lora_A" in name)

    assert torch.equal(first_matrix(), first_matrix()) and not torch.equal(first_matrix(), first_matrix("seed=1"))
    monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "cache"))
    cold, warm = (runs.here(tmp_path / name, *sft, "model.lora.rank=2") for name in ("cold", "warm"))
    runs.assert_same(cold, warm, tolerance=0)
