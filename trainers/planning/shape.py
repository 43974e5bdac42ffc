"""A transformer's sizes, from its config alone."""

import contextlib
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.config.repo_ids import is_repo_id
from trainers.config.schema import ModelConfig

HUB_SECONDS = 5
NEW_VOCABULARY = 49152  # that of the default tokenizer

_KEYS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size",
    "vocab_size",
)  # fmt: skip
# The presets', so that a dry run of a recipe needs no hub.
_KNOWN = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": dict(
        zip(_KEYS, (576, 30, 9, 3, 1536, 49152), strict=True), tie_word_embeddings=True
    ),
    "Qwen/Qwen3-8B": dict(zip(_KEYS, (4096, 36, 32, 8, 12288, 151936), strict=True)),
    "Qwen/Qwen2.5-7B": dict(zip(_KEYS, (3584, 28, 28, 4, 18944, 152064), strict=True)),
    "Qwen/Qwen2.5-32B": dict(zip(_KEYS, (5120, 64, 40, 8, 27648, 152064), strict=True)),
}


@dataclass(frozen=True)
class Shape:
    """Right for families that are built like Llama or GPT-2, with or without experts, and rough for others."""

    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    active_ffn: int  # the width that one token passes through
    all_ffn: int
    ffn_matrices: int
    vocabulary: int
    is_tied: bool
    context: int | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape | None":
        values = {**config, **(config.get("text_config") or {})}

        def first(*names: str) -> Any:
            return next((values[name] for name in names if isinstance(values.get(name), int) and values[name]), None)

        width, layers = first("hidden_size", "n_embd"), first("num_hidden_layers", "n_layer")
        heads, vocabulary = first("num_attention_heads", "n_head"), first("vocab_size")
        if not (width and layers and heads and vocabulary):
            return None
        dense, experts = (
            first("n_inner" if "n_embd" in values else "intermediate_size"),
            first("num_experts", "num_local_experts", "n_routed_experts"),
        )
        ffn = (experts and first("moe_intermediate_size")) or dense or 4 * width
        shared = first("shared_expert_intermediate_size") or 0
        return cls(
            *(width, layers, heads, first("num_key_value_heads") or heads, first("head_dim") or width // heads),
            *(ffn * (first("num_experts_per_tok") or 1) + shared, ffn * (experts or 1) + shared),
            *(2 if "n_embd" in values else 3, vocabulary, bool(values.get("tie_word_embeddings"))),
            first("max_position_embeddings", "n_positions"),
        )

    @property
    def attention_widths(self) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_width

    @property
    def layer(self) -> int:
        return self.width * (self.attention_widths + self.ffn_matrices * self.all_ffn + 2)

    @property
    def table(self) -> int:
        return self.vocabulary * self.width

    @property
    def tables(self) -> int:
        return self.table * (1 if self.is_tied else 2)

    @property
    def parameters(self) -> int:
        positions = (self.context or 0) if self.ffn_matrices == 2 else 0  # GPT-2 learns them
        return self.layers * self.layer + self.tables + (positions + 1) * self.width

    def adapter(self, rank: int) -> int:
        """LoRA's parameters, on every linear layer."""
        return self.layers * rank * (7 * self.width + self.attention_widths + self.ffn_matrices * self.active_ffn)

    def training_flops(self, length: int) -> int:
        """For each token, as the PaLM paper counts them: no recomputation, and attention as if it were not causal."""
        weights = self.layers * self.width * (self.attention_widths + self.ffn_matrices * self.active_ffn) + self.table
        return 6 * weights + 12 * self.layers * self.heads * self.head_width * length


def is_hub_id(name: str) -> bool:
    """Return whether a name that is no folder could be a repository's."""
    return not Path(name).expanduser().exists() and is_repo_id(name)


def find_shape(model: ModelConfig, may_ask_hub: bool) -> Shape | None:
    """Without transformers, for a launcher. None if the model's config cannot be had."""
    if not model.path:
        return Shape.of({"vocab_size": NEW_VOCABULARY, **model.shape, **model.config})
    found: list[Mapping[str, Any]] = []

    def read() -> None:
        with contextlib.suppress(Exception):  # the run itself will say what is wrong with the model
            if (folder := Path(model.path).expanduser()).is_dir():
                found.append(json.loads((folder / "config.json").read_text()))
            elif model.path in _KNOWN:
                found.append(_KNOWN[model.path])
            else:
                from huggingface_hub import hf_hub_download

                path = hf_hub_download(
                    model.path, "config.json", revision=model.revision, local_files_only=not may_ask_hub
                )
                found.append(json.loads(Path(path).read_text()))

    (thread := threading.Thread(target=read, daemon=True)).start()
    thread.join(HUB_SECONDS)
    return Shape.of({**found[0], **model.config}) if found else None
