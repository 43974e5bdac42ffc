"""Which norms, MLPs and rotations are taken for Llama's."""

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.llama import modeling_llama as llama
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.olmo2 import modeling_olmo2 as olmo2
from transformers.models.phi3 import modeling_phi3 as phi3

from tests.support import runs, tiny
from trainers.config.schema import LoraConfig, ModelConfig
from trainers.data.cache import Cache
from trainers.models import fused
from trainers.models.fast_path import wrap_causal_lm
from trainers.models.llama_like import is_llama_mlp, is_llama_norm, is_llama_rotation
from trainers.models.patching import has_replaced_forward
from trainers.models.source import ModelSource

WIDTH = 32


def norm_with(forward):
    return type("Norm", (llama.LlamaRMSNorm,), {"forward": forward})(WIDTH)


def mlp_with(forward=llama.LlamaMLP.forward, **settings):
    config = LlamaConfig(hidden_size=WIDTH, intermediate_size=48, **settings)
    return type("MLP", (llama.LlamaMLP,), {"forward": forward})(config)


def normalized(x, eps):
    exact = x.float()
    return (exact * torch.rsqrt(exact.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma_norm():
    norm = gemma2.Gemma2RMSNorm(WIDTH)
    norm.variance_epsilon = norm.eps
    return norm


def norm_with_zero_bias():
    norm = norm_with(lambda self, x: self.weight * normalized(x, self.variance_epsilon) + self.bias.to(x))
    norm.bias = torch.nn.Parameter(torch.zeros(WIDTH))
    return norm


def test_the_same_arithmetic_in_other_words_is_recognized():
    assert is_llama_norm(norm_with(lambda self, x: normalized(x, self.variance_epsilon) * self.weight))
    assert is_llama_mlp(mlp_with(lambda self, x: self.down_proj(self.up_proj(x) * F.silu(self.gate_proj(x)))))
    assert is_llama_rotation(phi3.apply_rotary_pos_emb)


@pytest.mark.parametrize(
    "make",
    [
        gemma_norm,
        norm_with_zero_bias,
        pytest.param(lambda: olmo2.Olmo2RMSNorm(WIDTH), id="rounded after the weight"),
        pytest.param(lambda: mamba2.Mamba2RMSNormGated(WIDTH, group_size=WIDTH), id="optional gate"),
        pytest.param(lambda: cohere.CohereLayerNorm(WIDTH), id="centred"),
        pytest.param(lambda: norm_with(lambda self, x: normalized(x, self.variance_epsilon)), id="no weight"),
        pytest.param(lambda: norm_with(lambda self, x: self.weight * normalized(x, 1e-5)), id="other epsilon"),
    ],
)
def test_a_norm_with_other_arithmetic_is_not(make):
    assert not is_llama_norm(make())


def clamped_in_fp16(self, x):
    output = llama.LlamaMLP.forward(self, x)
    return output.nan_to_num() if x.dtype == torch.float16 else output


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down_proj(F.silu(self.gate_proj(x).clamp(max=7)) * self.up_proj(x)),
        lambda self, x: self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x).clamp(min=-1e4)),
        lambda self, x: self.down_proj(F.silu(self.up_proj(x)) * self.gate_proj(x)),
        lambda self, x: self.down_proj(F.silu(self.gate_proj(x)).detach() * self.up_proj(x)),
        lambda self, x: self.down_proj(F.silu(F.linear(x, self.gate_proj.weight)) * self.up_proj(x)),
        clamped_in_fp16,
    ],
    ids=["clamped gate", "distant clamp", "swapped", "other gradient", "reads a weight itself", "clamped in fp16"],
)
def test_an_mlp_with_other_arithmetic_is_not(forward):
    assert not is_llama_mlp(mlp_with(forward))


def test_an_mlp_with_another_activation_is_not():
    assert is_llama_mlp(mlp_with(hidden_act="swish"))
    assert not is_llama_mlp(mlp_with(hidden_act="gelu"))


def rotate_first_64(query, key, cos, sin):
    rotated = llama.apply_rotary_pos_emb(query[..., :64], key[..., :64], cos[..., :64], sin[..., :64])
    return [torch.cat([part, whole[..., 64:]], -1) for part, whole in zip(rotated, (query, key), strict=True)]


@pytest.mark.parametrize(
    "rotation", [cohere.apply_rotary_pos_emb, rotate_first_64, None], ids=["interleaved", "partial", "absent"]
)
def test_another_rotation_is_not(rotation):
    assert not is_llama_rotation(rotation)


def test_a_model_that_rotates_part_of_each_head_keeps_its_own_rotation():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    model = wrap_causal_lm(tiny.model("phi3_longrope", rope_parameters=rope), 1.0, 64)
    assert "rms_norm" in {request.probe.__name__ for request in model.kernel_requests}
    assert "rotate" not in {request.probe.__name__ for request in model.kernel_requests}


def fused_parts(hf_model):
    return {name for name, module in hf_model.model.layers[0].named_children() if has_replaced_forward(module)}


def test_recognition_needs_no_real_weights_and_draws_no_random_number(model_folder):
    everything = {"input_layernorm", "post_attention_layernorm", "mlp", "self_attn"}
    for rank in (0, 2):
        source = ModelSource(ModelConfig(str(model_folder), lora=LoraConfig(rank=rank)), 0, runs.CPU, Cache())
        assert fused_parts(source.policy(1.0, 64).hf_model) == everything

    on_meta = tiny.model().to("meta")
    before = torch.get_rng_state()
    fused.fuse(on_meta)
    assert fused_parts(on_meta) == everything and torch.equal(torch.get_rng_state(), before)


def test_a_model_that_falls_back_to_the_plain_path_keeps_no_fused_part():
    stock = tiny.model()
    stock.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 1.1))
    model = wrap_causal_lm(stock, 1.0, 64)
    assert not fused_parts(model.hf_model) and stock.config._attn_implementation == "eager"
