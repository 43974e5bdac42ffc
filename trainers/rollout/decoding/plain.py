"""Sampling on the plain path: transformers' `generate` runs the model and its cache, and we draw the tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from trainers.models.causal_lm import CausalLM
from trainers.rollout.base import Request, Response, Sampling, WorkQueue
from trainers.rollout.decoding.sampling import SampleRng, check_finite, sample_tokens


def generate(
    model: CausalLM,
    on_progress: Callable[[], None],
    requests: Sequence[Request],
    sampling: Sampling,
    queue: WorkQueue | None = None,
) -> Iterator[tuple[int, list[Response]]]:
    """Sample one request at a time. Its rows are equally long, so nothing is padded."""
    queue = queue or WorkQueue(len(requests))
    while True:
        index = queue.take(0)
        if index is None:
            return
        tokens, log_probs = _sample(model, requests[index], sampling, on_progress)
        yield index, [_cut_at_stop(tokens[row], log_probs[row], sampling) for row in range(sampling.samples)]


def _sample(
    model: CausalLM, request: Request, sampling: Sampling, on_progress: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return tokens and log-probs as [samples, steps], up to the step at which the last sample has stopped."""
    rngs = [SampleRng((*request.key, sample)) for sample in range(sampling.samples)]
    rows = torch.arange(sampling.samples, device=model.device)
    all_tokens: list[Tensor] = []
    all_log_probs: list[Tensor] = []

    def force_own_draw(_input_ids: Tensor, logits: Tensor) -> Tensor:
        """Return logits from which a greedy search can take only the tokens that we have drawn."""
        step = len(all_tokens)
        uniforms = torch.from_numpy(np.concatenate([rng.uniforms(step, 1) for rng in rngs])).to(model.device)
        tokens, log_probs = sample_tokens(logits.float(), rows, uniforms, sampling, model.media_token_ids)
        all_tokens.append(tokens)
        all_log_probs.append(log_probs)
        on_progress()
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    hf_model = model.hf_model
    prompt = torch.from_numpy(request.prompt_ids).long().to(model.device).repeat(sampling.samples, 1)
    own_config = hf_model.generation_config
    # It is swapped in and not passed, or the model's own settings would fill its gaps with penalties and the like.
    hf_model.generation_config = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens, eos_token_id=sorted(sampling.stop_ids) or None, pad_token_id=0
    )
    try:
        hf_model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[force_own_draw])
    finally:
        hf_model.generation_config = own_config
    return torch.stack(all_tokens, dim=1).int().cpu().numpy(), torch.stack(all_log_probs, dim=1).cpu().numpy()


def _cut_at_stop(tokens: np.ndarray, log_probs: np.ndarray, sampling: Sampling) -> Response:
    stops = np.flatnonzero(np.isin(tokens, list(sampling.stop_ids)))
    truncated = len(stops) == 0
    length = len(tokens) if truncated else stops[0] + 1
    check_finite(log_probs[:length])
    return Response(tokens[:length], log_probs[:length], truncated)
