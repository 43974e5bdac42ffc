"""The matrix products that a step cannot do without, and the time that this machine needs for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from trainers.data.tree import Tree, common_prefix_length
from trainers.planning.shape import Shape


class Flops(NamedTuple):
    """Of a forward pass."""

    body: float  # for each token
    head: float  # for each token that is predicted
    attention: float  # for each pair of tokens

    @classmethod
    def of(cls, model: str | Path) -> "Flops":
        shape = Shape.of(AutoConfig.from_pretrained(model).to_dict())
        assert shape
        return cls(2 * shape.layers * shape.layer, 2 * shape.table, 4 * shape.layers * shape.heads * shape.head_width)

    def forward(self, samples: Sequence[Mapping[str, Any]]) -> float:
        """A beginning that samples share counts once."""
        if not samples:
            return 0.0
        pairs = sorted((s["prompt_ids"] + s["response_ids"][:-1], len(s["prompt_ids"])) for s in samples)
        tree = Tree.of([np.array(ids) for ids, _ in pairs])
        predicting = np.concatenate([path[prompt - 1 :] for path, (_, prompt) in zip(tree.paths, pairs, strict=True)])
        pairs_read = int((tree.positions + 1).sum())
        return len(tree.tokens) * self.body + len(np.unique(predicting)) * self.head + pairs_read * self.attention

    def rl_step(self, samples: Sequence[Mapping[str, Any]]) -> float:
        return self.forward(samples) + 3 * self.forward([sample for sample in samples if sample["advantage"]])

    def sft_step(self, metrics: Mapping[str, float], shared: int, is_lora: bool) -> float:
        """Without attention. All rows begin with `shared` tokens, and frozen weights need no gradient."""
        tokens = metrics["tokens"] - metrics["global_batch_size"] * (shared + 1) + shared
        return (2 if is_lora else 3) * (tokens * self.body + metrics["data/target_tokens"] * self.head)


def shared_start(model: str) -> int:
    """The tokens that the chat template puts before every question."""
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    return common_prefix_length(
        *map(np.array, AutoTokenizer.from_pretrained(model).apply_chat_template(chats)["input_ids"])
    )
