"""Chooses how a stock model runs: on the fast path if that is exact for it, and otherwise on the plain one."""

import contextlib
import logging
from typing import Any

import numpy as np
import torch

from trainers import kernels
from trainers.config.errors import brief
from trainers.data.sample import Sample
from trainers.models import attention, fused
from trainers.models.causal_lm import CausalLM, PackedLM
from trainers.models.head import Head
from trainers.models.recurrent import mixers
from trainers.models.vision.families import FAMILIES
from trainers.models.vision.towers import language_model_of

log = logging.getLogger(__name__)

SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
HYBRID_LAYER_TYPES = {"full_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}
TOLERANCE = 2e-3  # on log-probs in fp32, where rounding gives about 1e-5


def wrap_causal_lm(hf_model: Any, temperature: float, longest: int) -> CausalLM:
    """Wrap an fp32 model that will see sequences of up to `longest` tokens."""
    with contextlib.ExitStack() as undo:
        text_model = _text_model(hf_model)
        undo.callback(text_model.set_attn_implementation, text_model.config._attn_implementation)
        with kernels.recording_requests() as requests:
            obstacle = _known_obstacle(hf_model, longest) or _try_fast_path(hf_model, undo)
        if obstacle is None:
            undo.pop_all()
            model = PackedLM(hf_model, temperature)
            model.kernel_requests = frozenset(requests)
            return model
    log.warning(f"This model takes the plain path, which is exact but several times slower: {obstacle}.")
    return CausalLM(hf_model, temperature)


def _text_model(hf_model: Any) -> Any:
    """Return the model that gets our attention. A tower that may be run keeps the stock one."""
    return language_model_of(hf_model) if hf_model.config.model_type in FAMILIES else hf_model


def _known_obstacle(hf_model: Any, longest: int) -> str | None:
    """Return a reason against the fast path that a short comparison would miss, or report only as a wrong number."""
    config = hf_model.config.get_text_config()
    known_mixers = mixers.find_mixers(hf_model)
    supported = HYBRID_LAYER_TYPES if known_mixers else SUPPORTED_LAYER_TYPES
    unsupported = set(getattr(config, "layer_types", None) or ()) - supported
    if unsupported:
        return f"it has {', '.join(sorted(unsupported))} layers"
    is_stateful = getattr(hf_model, "_is_stateful", False)
    has_other_mixers = any(hasattr(module, "A_log") and module not in known_mixers for module in hf_model.modules())
    if has_other_mixers or (is_stateful and not known_mixers):
        return "it has recurrent layers of a kind that is not known here"
    if type(hf_model.get_output_embeddings()) not in (torch.nn.Linear, Head):
        return "its head is not one linear layer"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch"
    for rope in _rope_settings(config):
        if rope.get("rope_type") == "longrope" and longest > rope["original_max_position_embeddings"]:
            return "LongRoPE would switch for a whole batch when one sequence is long"
    return None


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """Return the model's settings of RoPE, and those that it has for each type of layer."""
    overall = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in overall.values() if isinstance(value, dict)]
    return [overall, *by_layer_type]


@torch.no_grad()
def _try_fast_path(hf_model: Any, undo: contextlib.ExitStack) -> str | None:
    """Switch the fast path on, and compare it with the stock forward on a small pack. Return what is wrong, if any."""
    plain = CausalLM(hf_model)
    packed = PackedLM(hf_model)
    samples = _probe_samples(vocabulary=hf_model.get_input_embeddings().weight.shape[0])
    (pack,) = packed.split(samples, micro_tokens=48)

    text_model = _text_model(hf_model)
    text_model.set_attn_implementation("eager")
    with mixers.in_plain_torch(hf_model):
        expected = torch.cat([plain(single).log_probs for single in plain.split(pack.samples, micro_tokens=1)])
    try:
        text_model.set_attn_implementation(attention.NAME)
        if text_model.config.get_text_config()._attn_implementation != attention.NAME:
            return "it does not use the attention interface of transformers"
        for handle in [*mixers.redirect(hf_model), *fused.fuse(hf_model)]:
            undo.enter_context(handle)
        difference = (packed(pack).log_probs - expected).abs().max().item()
    except Exception as error:  # An unknown model can fail in any way, and the plain path still serves it.
        return f"the fast path fails on it ({brief(error)})"
    if difference < TOLERANCE:
        return None
    return f"the fast path's log-probs differ from the stock model's by {difference:.2g}"


def _probe_samples(vocabulary: int) -> list[Sample]:
    """Return two samples that share a prompt, and one that shares nothing."""
    ids = np.random.default_rng(0).integers(vocabulary, size=24)
    pairs = [(ids[:5], ids[5:9]), (ids[:5], ids[9:15]), (ids[15:18], ids[18:])]
    return [Sample(prompt, response, np.ones(len(response), dtype=bool)) for prompt, response in pairs]
