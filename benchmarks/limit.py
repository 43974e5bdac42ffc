"""The matrix products that a step cannot do without, and the time that this machine needs for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from trainers.data.tree import Tree, common_prefix_length
from trainers.planning.shape import Shape


class Flops(NamedTuple):
    """The floating-point operations of a model's forward pass. A backward pass takes twice as many."""

    body: float  # for each token
    head: float  # for each token that is predicted
    attention: float  # for each pair of a query and a key

    @classmethod
    def of(cls, model: str | Path) -> "Flops":
        shape = Shape.of(AutoConfig.from_pretrained(model).to_dict())
        assert shape
        return cls(
            body=2 * shape.num_layers * shape.layer_parameters,
            head=2 * shape.table_parameters,
            attention=4 * shape.num_layers * shape.num_heads * shape.head_dim,
        )

    def forward(self, samples: Sequence[Mapping[str, Any]]) -> float:
        """Return the operations for samples as rollouts/ has them. A prefix that they share counts once."""
        if not samples:
            return 0.0
        samples = sorted(samples, key=_inputs)
        tree = Tree.of([np.array(_inputs(sample)) for sample in samples])
        predictors = [path[len(sample["prompt_ids"]) - 1 :] for sample, path in zip(samples, tree.paths, strict=True)]
        predicted_tokens = len(np.unique(np.concatenate(predictors)))
        attention_pairs = int((tree.positions + 1).sum())
        return len(tree.tokens) * self.body + predicted_tokens * self.head + attention_pairs * self.attention

    def rl_step(self, samples: Sequence[Mapping[str, Any]]) -> float:
        """Return the operations to sample them all, and to train on those that have an advantage."""
        trained = [sample for sample in samples if sample["advantage"]]
        return self.forward(samples) + 3 * self.forward(trained)

    def sft_step(self, metrics: Mapping[str, float], shared_prefix: int, is_lora: bool) -> float:
        """Return the operations of a step, without attention, if all rows begin with the same `shared_prefix`."""
        rows = metrics["global_batch_size"]
        input_tokens = metrics["tokens"] - rows  # A row's last token is only predicted.
        distinct_tokens = input_tokens - (rows - 1) * shared_prefix
        forward = distinct_tokens * self.body + metrics["data/target_tokens"] * self.head
        passes = 2 if is_lora else 3  # Frozen weights need no gradient.
        return passes * forward


def shared_prefix_length(model: str) -> int:
    """Return the number of tokens that the chat template puts before every question."""
    chats = [[{"role": "user", "content": text}] for text in ("a", "b")]
    first, second = AutoTokenizer.from_pretrained(model).apply_chat_template(chats)["input_ids"]
    return common_prefix_length(np.array(first), np.array(second))


def _inputs(sample: Mapping[str, Any]) -> list[int]:
    return sample["prompt_ids"] + sample["response_ids"][:-1]
