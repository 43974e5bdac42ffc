"""A model whose response lengths have a heavy tail, and a sampler that does nothing about it."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trainers.models.causal_lm import CausalLM
from trainers.rollout.base import WorkQueue
from trainers.rollout.builtin import BuiltinSampler

KINDS = 32  # of prompt
MEAN_LENGTHS = 8 * (1 - (np.arange(KINDS) + 0.5) / KINDS) ** (-1 / 1.1)  # quantiles of Pareto's law: 8 to 350


def make(folder: Path, width: int) -> tuple[Path, Path]:
    """Write the model and its prompts, and return their paths.

    Each kind of prompt starts a chain of its own two words, which ends at its own rate.
    """
    words = ["<eos>"]
    for kind in range(KINDS):
        words += [f"a{kind}", f"b{kind}"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<eos>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    _build_model(len(words), width).save_pretrained(folder)

    prompts = folder / "rows.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"a{number % KINDS}"}) + "\n" for number in range(4096)))
    return folder, prompts


def _build_model(vocabulary: int, width: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=vocabulary,
        eos_token_id=0,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:  # The layers are computed in full, and add nothing.
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()

    # A word's embedding is the one-hot of its kind, so the head's column for that kind holds the next log-probs.
    embedding = model.model.embed_tokens.weight.zero_()  # [vocabulary, width]
    head = model.lm_head.weight.fill_(-30.0)  # [vocabulary, width]
    for kind, mean_length in enumerate(MEAN_LENGTHS):
        own_words = slice(1 + 2 * kind, 3 + 2 * kind)
        embedding[own_words, kind] = 1
        head[0, kind] = -np.log(mean_length)
        head[own_words, kind] = np.log((1 - 1 / mean_length) / 2)
    head /= torch.tensor(width).sqrt()  # The final norm multiplies by that.
    return model


class FixedSplit(BuiltinSampler):
    """A sampler in which each rank takes every n-th prompt, however far behind it is."""

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Any]:
        rank = int(os.environ["RANK"])
        world_size = int(os.environ["WORLD_SIZE"])

        def fixed_queue(count: int) -> WorkQueue:
            return WorkQueue(count, world_size, next_index=itertools.count(rank, world_size).__next__)

        with super().serve(model, on_progress) as generate:
            yield lambda requests, sampling, _: generate(requests, sampling, fixed_queue(len(requests)))
