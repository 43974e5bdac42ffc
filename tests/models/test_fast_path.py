"""Packs against the stock model, one sequence at a time."""

import copy

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from tests.support.packs import gradients, make_samples
from trainers import kernels
from trainers.data.sample import Sample
from trainers.kernels import head
from trainers.models import fast_path
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.fast_path import wrap_causal_lm

GEMMA_NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]


def run_ours(model, samples, budget):
    for pack in model.split(samples, budget):
        log_probs = model(pack).log_probs
        pack.set_values("log_prob", log_probs)
        (log_probs * pack.values("weight")).sum().backward()
    return torch.from_numpy(np.concatenate([s.values["log_prob"][s.loss_mask] for s in samples]))


def run_stock(stock, samples, temperature):
    found = []
    for s in samples:
        found.append(tiny.stock_log_probs(stock, s.prompt_ids, s.response_ids, temperature)[s.loss_mask])
        (found[-1] * torch.tensor(s.values["weight"][s.loss_mask])).sum().backward()
    return torch.cat(found).detach()


def assert_equals_stock(model, stock, samples, budget):
    expected = run_stock(stock, samples, model.temperature)
    torch.testing.assert_close(run_ours(model, samples, budget), expected, atol=5e-5, rtol=0)
    assert_same_gradients(model.hf_model, stock)


def assert_same_gradients(ours, stock):
    scale = max(gradient.abs().max().item() for gradient in gradients(stock).values())
    torch.testing.assert_close(gradients(ours), gradients(stock), atol=2e-5 * scale, rtol=0)


@pytest.mark.parametrize(("form", "budget"), [("native", 1), ("native", 40), ("native", 4096), ("portable", 4096)])
@pytest.mark.parametrize("case", tiny.FAST)
def test_log_probs_and_gradients_equal_the_stock_models(case, form, budget):
    kernels.start(form, runs.CPU.torch_device)
    stock = tiny.model(case)
    model = wrap_causal_lm(copy.deepcopy(stock), 0.7, 64)
    assert type(model) is PackedLM
    assert_equals_stock(model, stock, make_samples(), budget)


@pytest.mark.parametrize("case", ["llama", "mistral_window", "gemma2_soft_caps", "qwen3_5", "granite_mamba2"])
def test_sequences_that_span_many_tiles(case, form):
    stock = tiny.model(case)
    samples = make_samples(prompt_lengths=(300, 3), response_lengths=(2, 140, 1100))
    assert_equals_stock(wrap_causal_lm(copy.deepcopy(stock), 1.0, 2048), stock, samples, 8192)


@pytest.mark.parametrize("case", ["phi_head_bias", "gemma2_soft_caps"])
@pytest.mark.parametrize("kept", [0, 40_000, 2**26], ids=["none kept", "some kept", "all kept"])
def test_a_vocabulary_of_many_slices(case, kept, form, monkeypatch):
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    monkeypatch.setattr(head, "CPU_LOGITS", 1)
    stock, samples = tiny.model(case, vocab_size=1000), make_samples(vocabulary=1000)
    model = wrap_causal_lm(copy.deepcopy(stock), 0.7, 64)
    assert_equals_stock(model, stock, samples, 4096)

    (pack,) = model.split(samples[2:3], 4096)
    logits = stock(torch.from_numpy(samples[2].inputs)[None]).logits[0, pack.sources] / 0.7
    entropies = [model(pack).entropy, torch.distributions.Categorical(logits=logits).entropy()]
    torch.testing.assert_close(*entropies)
    for one, entropy in zip((model.hf_model, stock), entropies, strict=True):
        one.zero_grad()
        (entropy * pack.values("weight")).sum().backward()
    assert_same_gradients(model.hf_model, stock)


@pytest.mark.parametrize("case", ["llama", "gpt2", "gpt_oss_sinks", "mamba", "qwen3_5"])
def test_gradient_checkpointing_saves_less_and_changes_nothing(case, form):
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            for pack in model.split(make_samples(), 4096):
                model(pack)
        return sum(sizes)

    stock = tiny.model(case)
    model = wrap_causal_lm(copy.deepcopy(stock), 1.0, 64)
    before = saved_bytes(model)
    model.checkpoint_layers()
    assert saved_bytes(model) < before / 2
    assert_equals_stock(model, stock, make_samples(), 4096)


@pytest.mark.parametrize("case", ["llama", "gemma2_soft_caps", "gpt_oss_sinks", "qwen3_5", "granite_mamba2"])
def test_bf16_is_as_close_to_fp32_as_the_stock_models_bf16(case, form):
    # Every token takes all experts. Where rounding changes a router's choice, that one token decides the comparison.
    exact, samples = tiny.model(case, num_experts_per_tok=4), make_samples()
    rounded, model = copy.deepcopy(exact).bfloat16(), wrap_causal_lm(copy.deepcopy(exact), 1.0, 64).bfloat16()
    expected = run_stock(exact, samples, 1.0)
    errors = [(got - expected).abs().mean() for got in (run_ours(model, samples, 4096), run_stock(rounded, samples, 1))]
    assert errors[0] < 1.5 * errors[1]
    flat = [torch.cat([g.float().flatten() for g in gradients(m).values()]) for m in (model.hf_model, rounded, exact)]
    assert (flat[0] - flat[2]).norm() < 1.5 * (flat[1] - flat[2]).norm()


def test_changing_one_sample_of_a_pack_does_not_move_another():
    model, prompt, mask = wrap_causal_lm(tiny.model(), 1.0, 64), np.arange(5, 10), np.ones(4, dtype=bool)
    found = []
    for neighbour in ([1, 2, 3, 4], [4, 9, 9, 9]):
        (pack,) = model.split([Sample(prompt, np.array(ids), mask) for ids in (neighbour, [7, 8, 9, 10])], 64)
        found.append(model(pack).log_probs.view(2, 4))
    assert torch.equal(found[0][1], found[1][1]) and not torch.equal(found[0][0], found[1][0])


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm", "mlp", "self_attn"}),
        ("gemma2_soft_caps", {"self_attn", *(f"{one}_layernorm" for one in GEMMA_NORMS)}),  # its gate is a GELU
        ("qwen3_5", {"input_layernorm", "post_attention_layernorm", "mlp", "linear_attn", "linear_attn.norm"}),
        ("cohere_scaled_logits", {"mlp"}),  # it rotates neighbours, and not halves
    ],
)
def test_only_blocks_that_are_llamas_are_fused(case, parts):
    layer = wrap_causal_lm(tiny.model(case), 1.0, 64).layers()[0]
    assert {name for name, module in layer.named_modules() if "forward" in vars(module)} == parts


@pytest.mark.parametrize(("prompt", "sizes"), [(10, [810, 810, 410]), (90, [1190, 990]), (600, [2000, 1200])])
def test_a_pack_on_a_cpu_grows_only_to_save_a_long_prompt(prompt, sizes):
    samples = [Sample(np.arange(prompt), np.full(101, i), np.ones(101, dtype=bool)) for i in range(20)]
    assert [len(pack.tree.tokens) for pack in wrap_causal_lm(tiny.model(), 1.0, 64).split(samples, 2048)] == sizes


def test_a_prompt_is_in_its_pack_once():
    prompt, mask = np.arange(20), np.ones(5, dtype=bool)
    (pack,) = wrap_causal_lm(tiny.model(), 1.0, 64).split([Sample(prompt, np.full(5, i), mask) for i in range(8)], 64)
    assert len(pack.tree.tokens) == 20 + 8 * 4


@pytest.mark.parametrize("case", tiny.PLAIN)
def test_other_models_take_the_plain_path_with_a_notice(case, caplog):
    stock = tiny.model(case)
    model = wrap_causal_lm(copy.deepcopy(stock), 0.7, 64)
    assert type(model) is CausalLM and "takes the plain path" in caplog.text
    assert_equals_stock(model, stock, make_samples(prompt_lengths=(3, 25)), 4096)


def test_longrope_is_fast_while_no_sequence_is_long():
    assert type(wrap_causal_lm(tiny.model("phi3_longrope"), 1.0, 32)) is PackedLM


def test_the_probe_catches_a_difference_that_no_rule_knows(caplog):
    stock = tiny.model()
    stock.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 1.1))
    assert fast_path._known_obstacle(stock, 64) is None
    assert type(wrap_causal_lm(stock, 1.0, 64)) is CausalLM and "differ from the stock model's" in caplog.text
