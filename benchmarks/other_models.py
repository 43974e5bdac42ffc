"""What the workloads of a hybrid and of images need beyond the data folder."""

import dataclasses
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import HYBRID, MODEL, Workload
from examples.shapes import draw
from trainers.algorithms.context import Context
from trainers.algorithms.policy_gradient import PolicyGradient
from trainers.models import fast_path

# Qwen3.5-0.8B at half its width, and with the default model's vocabulary. The heads keep their real sizes.
HYBRID_SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


class OnPlainPath(PolicyGradient):
    """The same algorithm, whose model is kept off the fast path."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        mock.patch.object(fast_path, "_known_obstacle", return_value="the benchmark asks for it").start()


def prepared(work: Workload, scratch: Path) -> Workload:
    """Return the workload with its model or its pictures made, in `scratch`."""
    if work.has_images:
        draw.write(scratch)
        return dataclasses.replace(work, file=str(scratch / "train.jsonl"))
    if work.model != HYBRID:
        return work
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **HYBRID_SHAPE, **tokens))
    model.save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)
    return dataclasses.replace(work, model=str(scratch))
