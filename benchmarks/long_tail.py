"""A model whose response lengths have a heavy tail, and a sampler that does nothing about it."""

import contextlib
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
    """The model and its prompts. Each kind of prompt starts a chain of its own two words, which ends at its own rate.

    The layers are computed in full, and add nothing: their output projections are zero.
    """
    words = ["<eos>", *(f"{letter}{kind}" for kind in range(KINDS) for letter in "ab")]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<eos>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes)).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embedding, logits = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.fill_(-30.0)
    for kind, length in enumerate(MEAN_LENGTHS):
        own = slice(1 + 2 * kind, 3 + 2 * kind)
        embedding[own, kind] = 1
        logits[0, kind], logits[own, kind] = -np.log(length), np.log((1 - 1 / length) / 2)
    logits /= torch.tensor(width).sqrt()  # the final norm multiplies by that
    model.save_pretrained(folder)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"a{n % KINDS}"}) + "\n" for n in range(4096)))
    return folder, folder / "rows.jsonl"


class FixedSplit(BuiltinSampler):
    """Each rank takes every n-th prompt."""

    @contextlib.contextmanager
    def serve(self, model: CausalLM, on_progress: Callable[[], None]) -> Iterator[Any]:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

        def mine(count: int) -> WorkQueue:
            return WorkQueue(count, size, iter(range(rank, count + 2 * size, size)).__next__)

        with super().serve(model, on_progress) as generate:
            yield lambda requests, sampling, _: generate(requests, sampling, mine(len(requests)))
