"""The estimate of memory, engine=auto, the recipes, and what cannot work."""

import json
from unittest import mock

import pytest
import torch

from launchers.dispatch import open_launcher
from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.config.groups import groups
from trainers.engines.offload import HostBuffers
from trainers.planning import deepspeed_json, fit, memory
from trainers.planning.run_setup import RunSetup
from trainers.planning.shape import Shape, find_shape


def facts(*words):
    launcher = open_launcher(runs.job(*words, "dry_run=true"))
    return fit.forecast(launcher.job.config, launcher.devices)


@pytest.mark.parametrize("case", ["llama", "qwen3", "qwen3_moe", "gpt2", "qwen2_moe_window_in_mask"])
def test_parameters_are_counted_from_the_config(case):
    stock = tiny.model(case)
    assert Shape.of(stock.config.to_dict()).parameters == pytest.approx(stock.num_parameters(), rel=0.04)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("llama_7b", 6.74),
        ("llama_13b", 13.02),
        ("llama_70b", 68.98),
        ("qwen3_8b", 8.19),
        ("qwen25_7b", 7.62),
        ("qwen25_32b", 32.76),
    ],
)
def test_the_presets_have_their_published_sizes(model, billions):
    words = ["model.config.vocab_size=32000"] * model.startswith("llama")
    shape = find_shape(runs.job(f"model={model}", *words).config.model, may_ask_hub=False)
    assert shape.parameters / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize(
    ("words", "engine"),
    [
        (["hw=cuda8"], "ddp"),
        (["hw=cuda8", "model=qwen3_8b", "model.lora.rank=16"], "ddp"),
        (["hw=cuda8", "model=qwen3_8b"], "zero2"),
        (["hw=cuda8", "model=qwen25_32b", "launcher=slurm", "launcher.nodes=2"], "zero3"),
        (["hw=cuda1", "model=qwen3_8b"], "zero3 (offload)"),
    ],
)
def test_auto_takes_the_simplest_engine_that_fits(words, engine):
    found = facts("algo=sft", "data=gsm8k", "model.gradient_checkpointing=true", *words)
    assert found["engine"].startswith(f"{engine} on") and "warning" not in found


@pytest.mark.parametrize(
    ("words", "engine", "adjusted"),
    [
        ([], "zero3", "train.micro_tokens=4096"),
        (["model=qwen25_7b"], "zero3", ""),
        (["model=smollm2_135m"], "ddp", ""),
        (["rollout.max_new_tokens=8000"], "zero2", "model.gradient_checkpointing=true"),  # one sample fills a pack
        (["train.micro_tokens=8192"], "zero2", "model.gradient_checkpointing=true"),
        (["train.micro_tokens=8192", "model.gradient_checkpointing=false"], "zero3 (offload)", ""),
        (["engine.adjustable=[]"], "zero3 (offload)", ""),
        (["engine=zero2"], "zero2", ""),
        (["algo=sft", "model=qwen25_32b"], "zero3 (offload)", "model.gradient_checkpointing=true"),
    ],
)
def test_auto_shrinks_packs_and_then_checkpoints_before_it_offloads(words, engine, adjusted):
    found = facts("hw=cuda8", "hw.memory_gib=64", "data=gsm8k", "model=qwen3_8b", *words)
    assert found["engine"].startswith(f"{engine} on")
    assert found.get("adjusted", "").partition(",")[0] == adjusted


def test_auto_leaves_alone_what_a_recipe_or_a_site_sets(tmp_path, monkeypatch):
    def adjustable(*words):
        return runs.make_job(runs.composed(*words), []).config.engine.adjustable

    assert adjustable() == ["train.micro_tokens", "model.gradient_checkpointing"]
    assert adjustable("experiment=pretrain_llama7b_dtk", "engine=auto") == ["model.gradient_checkpointing"]
    (tmp_path / "site.yaml").write_text("model: {gradient_checkpointing: false}\n")
    monkeypatch.setenv("TRAINERS_SITE", str(tmp_path / "site.yaml"))
    assert adjustable() == ["train.micro_tokens"]


def test_a_run_takes_and_shows_what_auto_has_adjusted(sft, tmp_path, capsys):
    def passes(folder, *words):
        seen = []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append(None)):
            runs.here(tmp_path / folder, *sft, "train.steps=1", *words)
        return len(seen)

    passes("first")  # A process's first run makes more.
    assert passes("tight", "hw.memory_gib=0.1") > passes("roomy")  # Its layers are computed twice.
    assert capsys.readouterr().out.count("model.gradient_checkpointing=true, by engine=auto") == 1
    runs.assert_same(tmp_path / "tight", tmp_path / "roomy")


@pytest.mark.parametrize(
    ("words", "overlaps"),
    [("hw=cuda8 engine=zero1", False), ("hw=cuda8 engine=zero2", True), ("hw=cpu2 engine=zero2", False)],
)
def test_zero2_overlaps_its_reduction_on_an_accelerator(words, overlaps):
    settings = deepspeed_json.settings(runs.job(*words.split()).config, "bf16", "bf16", width=4096, parameters=10**9)
    assert settings["zero_optimization"]["overlap_comm"] is overlaps


def test_the_estimate_counts_the_buffers_of_the_overlap():
    def buffers(hw):
        config = runs.job(f"hw={hw}", "algo=sft", "engine=zero2", "model=qwen3_8b").config
        load = RunSetup(config, find_shape(config.model, may_ask_hub=False), 1024, 8, "bf16", 80 * memory.GIB)
        overhead = memory.CPU_OVERHEAD if hw == "cpu" else memory.ACCELERATOR_OVERHEAD
        return memory.estimate(load, config.engine).buffers - overhead

    bucket, head = 4096 * 4096, 151936 * 4096
    assert buffers("cuda8") - buffers("cpu") == pytest.approx(2 * (bucket + head))


def estimated(*words):
    config = runs.job("hw=cuda8", "data=gsm8k", *words).config
    setup = fit.assumed_setup(config, find_shape(config.model, may_ask_hub=False), devices=8)
    return memory.estimate(setup, config.engine)


def test_cp_divides_a_long_sequence_and_multiplies_a_pack_of_short_ones():
    def activations(length, cp):
        words = ["algo=sft", "model=qwen3_8b", "engine=mesh", "train.batch_size=1024"]
        return estimated(*words, f"data.max_length={length}", f"engine.cp={cp}").activations

    assert 1 / 4 < activations(32768, cp=4) / activations(32768, cp=1) < 0.28
    assert 1 < activations(1024, cp=4) / activations(1024, cp=1) < 1.1


def test_a_rank_gathers_only_its_own_experts():
    words = ["algo=sft", "model=llama_7b", "engine=mesh", "model.config.num_experts=8"]
    whole, split = estimated(*words), estimated(*words, "engine.ep=8")
    assert split.state == whole.state
    assert split.buffers - memory.ACCELERATOR_OVERHEAD < (whole.buffers - memory.ACCELERATOR_OVERHEAD) / 3


def test_tp_splits_the_embedding_and_the_head_only_if_it_divides_the_vocabulary():
    def weights(vocabulary):
        words = ["algo=sft", "model=llama_7b", "engine=mesh", "engine.tp=8"]
        return estimated(*words, f"model.config.vocab_size={vocabulary}").weights

    assert weights(32001) - weights(32000) == 2 * 2 * 4096 * (32001 - 32000 / 8)


def test_nf4_is_sharded_in_four_bits_and_sampled_from_in_sixteen():
    words = ["model=qwen25_32b", "model.lora.rank=16", "model.quantize=nf4"]
    assert estimated(*words, "engine=zero3").weights == pytest.approx(estimated(*words, "engine=ddp").weights / 8)
    assert facts("hw=cuda8", "hw.memory_gib=20", "algo=sft", "data=gsm8k", *words)["engine"].startswith("zero3 on")
    assert "warning" not in facts("hw=cuda8", "hw.memory_gib=48", "engine=auto", *words)
    with pytest.raises(ConfigError, match=r"sampler needs its copy .* 61 GiB, and a device has 48"):
        facts("hw=cuda8", "hw.memory_gib=48", "engine=zero3", *words)


def test_what_cannot_fit_is_said_before_starting(sft, tmp_path, caplog):
    assert "does not fit" in facts("algo=sft", "hw=cuda8", "model=qwen3_8b", "engine=ddp")["warning"]
    with pytest.raises(ConfigError, match=r"sampler needs its copy .* 129 GiB, and a device has 80"):
        facts("hw=cuda8", "model=llama_70b", "engine=zero3")
    assert "GiB of the host's" in facts("algo=sft", "hw=cuda8", "model=llama_70b")["memory"]
    assert "cannot be had" in facts("hw=cuda8", "model.path=./absent")["memory"]
    runs.here(tmp_path, *sft, "hw.memory_gib=0.1")
    assert "does not fit" in caplog.text


@pytest.mark.parametrize("name", groups()["experiment"][1:])
def test_each_recipe_renders_and_fits_its_hardware(name):
    job = runs.make_job(runs.composed(f"experiment={name}", "dry_run=true"), [])
    launcher = open_launcher(job)
    assert "-m trainers.distributed.torchrun" in str(launcher.preview()) and not job.ineffective_keys
    assert fit.forecast(launcher.job.config, launcher.devices).keys() == {"engine", "memory"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["engine=mesh", "engine.tp=3", "hw=cuda8"], "does not divide the 8 devices"),
        (["engine=mesh", "engine.tp=2", "hw=cuda8"], "the model's 9 attention heads. Choose from 1, 3, 9"),
        (["engine=mesh", "engine.pp=4", "hw=cuda8"], "the model's 30 layers"),
        (
            ["engine=mesh", "engine.tp=8", "hw=cuda8", "model=qwen25_7b", "model.config.num_attention_heads=32"],
            "4 key-value",
        ),
        (["engine=mesh", "engine.tp=3", "algo=dapo"], "serve only SFT, pretraining, DPO and KTO"),
        (["engine=mesh", "engine.tp=3", "model.lora.rank=2", "model.quantize=nf4"], "cannot split quantized layers"),
        (["engine=mesh", "engine.sp=true"], "without an engine.tp above 1"),
        (["engine=zero2", "engine.tp=3"], "without engine=mesh"),
        (["engine.offload=true"], "without engine=zero1"),
        (["data=megatron", "data.train=x"], "algo=pretrain only"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        runs.previewed("algo=sft", *words)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_optimization": {"stage": 2}}, "`zero_optimization.stage` to 2, which clashes with engine=zero3"),
        ({"gradient_clipping": 0.5}, "clashes with optim.max_grad_norm=1.0"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "clashes with optim.lr"),
        ({"gradient_accumulation_steps": 4}, "clashes with train.micro_tokens"),
        ({"fp16": {"enabled": True}}, "clashes with train.precision=bf16"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "clashes with engine.offload"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "would change the result"),
        ({"gradient_cliping": 1.0}, "`gradient_cliping`, which would have no effect"),
        ([], "not a JSON object"),
    ],
)
def test_a_clash_in_a_users_json_is_named(content, message, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=message):
        runs.job("engine=zero3", f"engine.deepspeed_json={tmp_path}/ds.json", "train.precision=bf16")


def test_a_users_json_is_kept_and_its_auto_values_are_filled_in(tmp_path):
    zero = {"stage": "auto", "reduce_bucket_size": "auto", "sub_group_size": 7, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": "auto"}}))
    config = runs.job("engine=zero3", f"engine.deepspeed_json={tmp_path}/ds.json").config
    settings = deepspeed_json.settings(config, "bf16", "bf16", width=4096, parameters=10**9)
    assert settings["zero_optimization"].items() >= (zero | {"stage": 3, "reduce_bucket_size": 4096**2}).items()
    assert settings["bf16"] == {"enabled": True} and "auto" not in json.dumps(settings)


def test_offload_in_a_users_json_counts_as_the_key_does(tmp_path):
    def job(zero, *words):
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        words = ["hw=cuda8", "model=qwen25_32b", "algo=sft", "engine=zero3", *words]
        return runs.job(*words, f"engine.deepspeed_json={tmp_path}/ds.json").config

    def estimate(config):
        load = RunSetup(config, find_shape(config.model, False), 1024, 8, "bf16", 80 * memory.GIB, memory.GIB)
        return memory.estimate(load, config.engine), fit.choose_engine(load)[1]

    on_host = {"device": "cpu", "pin_memory": True}
    both, warning = estimate(job({"offload_optimizer": on_host, "offload_param": on_host}))
    assert both == estimate(job({}, "engine.offload=true"))[0] and "The host has only 1 GiB" in warning
    optimizer, neither = estimate(job({"offload_optimizer": on_host}))[0], estimate(job({}))[0]
    assert (optimizer.weights, optimizer.state, neither.host) == (neither.weights, both.state, 0)

    config = job({"offload_optimizer": {"device": "auto"}}, "engine.offload=true")
    settings = deepspeed_json.settings(config, "bf16", "bf16", width=4096, parameters=10**9)
    assert settings["zero_optimization"]["offload_optimizer"] == on_host


def test_offload_frees_memory_and_keeps_every_view():
    whole, kept = torch.arange(8.0), torch.ones(2)
    view = whole[2:]
    with HostBuffers(runs.CPU).offload([whole, view, kept], keep=[kept[1:]]):
        assert (whole.untyped_storage().nbytes(), kept.untyped_storage().nbytes()) == (0, 8)
    whole += 1
    assert view.tolist() == [3, 4, 5, 6, 7, 8]


def test_offload_pins_its_buffers_once_and_waits_once_each_way(monkeypatch):
    accelerator = mock.Mock(is_cpu=False, torch_device=torch.device("cpu"))
    empty, pinned = torch.empty, []

    def pinning_empty(size, pin_memory=False, **options):
        if pin_memory:
            pinned.append(size)
        return empty(size, **options)

    monkeypatch.setattr(torch, "empty", pinning_empty)
    tensors = [torch.arange(10.0), torch.arange(3, dtype=torch.int8), torch.arange(9.0).bfloat16()]  # 61 bytes
    buffers = HostBuffers(accelerator, chunk_bytes=16)
    for rollout in (1, 2):
        wanted = [tensor.add_(1).clone() for tensor in tensors]
        with pytest.raises(EOFError), buffers.offload(tensors, keep=[]):
            assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [0, 0, 0]
            raise EOFError
        torch.testing.assert_close(tensors, wanted, rtol=0, atol=0)
        assert (pinned, accelerator.synchronize.call_count) == ([16] * 4, 2 * rollout)


def test_only_the_actor_is_on_the_device_while_it_samples(small, tmp_path, monkeypatch):
    from trainers.engines.parallel_engine import ParallelEngine

    real, seen = ParallelEngine.whole_model, []

    def whole_model(engine, role):
        parts = {name: [*h.resident_weights(), *h.resident_state()] for name, h in engine.models.items()}
        seen.append({name: sum(t.untyped_storage().nbytes() for t in tensors) for name, tensors in parts.items()})
        return real(engine, role)

    monkeypatch.setattr(ParallelEngine, "whole_model", whole_model)
    runs.here(tmp_path, *small, "algo=ppo", "rollout.offload=true", "train.precision=bf16")
    assert seen[2] == {"actor": 2 * tiny.model().num_parameters(), "reference": 0, "critic": 0}
    assert all(runs.metrics(tmp_path)[-1][f"timing/resharding_to_{side}"] > 0 for side in ("infer", "train"))
