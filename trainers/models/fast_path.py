"""Choose a model's path: the fast one if it is exact for this model, else the plain one."""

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

log = logging.getLogger(__name__)

SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
TOLERANCE = 2e-3  # on log-probs in fp32, where rounding gives about 1e-5


def wrap_causal_lm(hf_model: Any, temperature: float, longest: int) -> CausalLM:
    """Wrap an fp32 model that will see sequences of up to `longest` tokens."""
    original = hf_model.config._attn_implementation
    with kernels.recording_requests() as demands:
        obstacle = _known_obstacle(hf_model, longest) or _probe(hf_model)
    if obstacle is None:
        model = PackedLM(hf_model, temperature)
        model.demands = frozenset(demands)
        return model
    log.warning(f"This model takes the plain path, which is exact but several times slower: {obstacle}.")
    hf_model.set_attn_implementation(original)
    fused.undo(hf_model)
    return CausalLM(hf_model, temperature)


def _known_obstacle(hf_model: Any, longest: int) -> str | None:
    """What a short probe would miss, or could only report as a wrong number."""
    config = hf_model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - SERVED_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if getattr(hf_model, "_is_stateful", False):
        return "it has recurrent layers"
    if type(hf_model.get_output_embeddings()) not in (torch.nn.Linear, Head):
        return "its head is not one linear layer"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch"
    rope = getattr(config, "rope_parameters", None) or {}
    for one in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if one.get("rope_type") == "longrope" and longest > one["original_max_position_embeddings"]:
            return "LongRoPE would switch for a whole batch when one sequence is long"
    return None


@torch.no_grad()
def _probe(hf_model: Any) -> str | None:
    """Compare the fast path with the stock forward on a small tree. Leaves the fast one switched on."""
    ids = np.random.default_rng(0).integers(hf_model.get_input_embeddings().weight.shape[0], size=24)
    pairs = [(ids[:5], ids[5:9]), (ids[:5], ids[9:15]), (ids[15:18], ids[18:])]
    samples = [Sample(prompt, response, np.ones(len(response), dtype=bool)) for prompt, response in pairs]
    plain, packed = CausalLM(hf_model), PackedLM(hf_model)
    (pack,) = packed.split(samples, len(ids) * 2)
    hf_model.set_attn_implementation("eager")
    expected = torch.cat([plain(one).log_probs for one in plain.split(pack.samples, 1)])
    try:
        hf_model.set_attn_implementation(attention.NAME)
        if hf_model.config.get_text_config()._attn_implementation != attention.NAME:
            return "it does not use the attention interface of transformers"
        fused.fuse(hf_model)
        gap = (packed(pack).log_probs - expected).abs().max().item()
    except Exception as error:  # an unknown model can fail in any way, and the plain path still serves it
        return f"the fast path fails on it ({brief(error)})"
    return None if gap < TOLERANCE else f"the fast path's log-probs differ from the stock model's by {gap:.2g}"
