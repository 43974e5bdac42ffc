"""Sampling on the plain path: the stock `generate` runs the model and its cache, and we draw the tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from trainers.models.causal_lm import CausalLM
from trainers.rollout.base import Request, Response, Sampling, WorkQueue
from trainers.rollout.decoding.draw import Dice, draw, require_finite


def generate(
    model: CausalLM,
    on_progress: Callable[[], None],
    requests: Sequence[Request],
    sampling: Sampling,
    queue: WorkQueue | None = None,
) -> Iterator[tuple[int, list[Response]]]:
    """One group at a time: its rows are equally long, so nothing is padded."""
    queue = queue or WorkQueue(len(requests))
    while (index := queue.take(0)) is not None:
        yield index, _group(model, requests[index], sampling, on_progress)


def _group(model: CausalLM, request: Request, sampling: Sampling, on_progress: Callable[[], None]) -> list[Response]:
    dice = [Dice(request, sample) for sample in range(sampling.samples)]
    rows = torch.arange(len(dice), device=model.device)
    drawn: list[tuple[Tensor, Tensor]] = []

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        uniforms = torch.from_numpy(np.concatenate([die.numbers(len(drawn), 1) for die in dice])).to(model.device)
        drawn.append(draw(logits.float(), rows, uniforms, sampling))
        on_progress()
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0.0)

    prompt = torch.from_numpy(request.prompt_ids).long().to(model.device).repeat(len(dice), 1)
    stops = sorted(sampling.stop_ids)
    greedy = GenerationConfig(max_new_tokens=sampling.max_new_tokens, eos_token_id=stops or None, pad_token_id=0)
    # Swapped in and not passed, or the model's own settings would fill its gaps with penalties and the like.
    own, model.hf_model.generation_config = model.hf_model.generation_config, greedy
    try:
        model.hf_model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[force_our_draw])
    finally:
        model.hf_model.generation_config = own

    tokens, log_probs = (torch.stack(part, dim=1).cpu().numpy() for part in zip(*drawn, strict=True))
    responses = []
    for ids, scores in zip(tokens.astype(np.int32), log_probs, strict=True):
        ends = np.flatnonzero(np.isin(ids, stops))
        length = ends[0] + 1 if len(ends) else len(ids)
        responses.append(Response(ids[:length], require_finite(scores[:length]), truncated=not len(ends)))
    return responses
