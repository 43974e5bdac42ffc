"""A transformer's sizes, from its config alone."""

import contextlib
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainers.config.schema import ModelConfig

HUB_SECONDS = 5  # A launcher waits no longer for a model's config.
DEFAULT_VOCAB_SIZE = 49152  # of the tokenizer that a new model takes by default
# Families whose norms, rotation and dense MLP are known to get our kernels. Only a run can tell for others.
_FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def _config(family: str, hidden: int, layers: int, heads: int, kv_heads: int, ffn: int, vocab: int) -> dict[str, Any]:
    return {
        "model_type": family,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
    }


# The configs of the models in conf/model, so that a dry run of a recipe needs no hub.
_KNOWN_CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        **_config("llama", hidden=576, layers=30, heads=9, kv_heads=3, ffn=1536, vocab=49152),
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-8B": _config("qwen3", hidden=4096, layers=36, heads=32, kv_heads=8, ffn=12288, vocab=151936),
    "Qwen/Qwen2.5-7B": _config("qwen2", hidden=3584, layers=28, heads=28, kv_heads=4, ffn=18944, vocab=152064),
    "Qwen/Qwen2.5-32B": _config("qwen2", hidden=5120, layers=64, heads=40, kv_heads=8, ffn=27648, vocab=152064),
}


@dataclass(frozen=True)
class Shape:
    """A model's sizes. They are right for families like Llama or GPT-2, with or without experts, and else rough."""

    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    active_ffn_size: int  # the feed-forward units that one token passes through
    total_ffn_size: int  # those of all experts
    ffn_matrices: int  # 3 with a gate, and 2 without
    vocab_size: int
    is_tied: bool  # The head is the embedding.
    context_length: int | None
    num_experts: int = 0  # in a layer
    experts_per_token: int = 0
    routed_ffn_size: int = 0  # the part of total_ffn_size that lies in those experts
    has_fused_blocks: bool = False
    has_head_norms: bool = False  # It normalizes each head's query and key.
    tower_parameters: int = 0  # those that read images, roughly
    # What a hybrid's recurrent layers, and gates on attention, add to the mean layer. It may be negative.
    mixer_surplus: int = 0

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape | None":
        """Return the shape that a config.json describes, or None if it lacks the basic sizes."""
        values = {**config, **(config.get("text_config") or {})}

        def size(*names: str) -> int:
            """Return the first of these sizes that the config has, or 0."""
            for name in names:
                if isinstance(values.get(name), int) and values[name]:
                    return values[name]
            return 0

        hidden_size = size("hidden_size", "n_embd")
        num_layers = size("num_hidden_layers", "n_layer")
        num_heads = size("num_attention_heads", "n_head")
        vocab_size = size("vocab_size")
        if not (hidden_size and num_layers and num_heads and vocab_size):
            return None

        is_like_gpt2 = "n_embd" in values
        num_experts = size("num_experts", "num_local_experts", "n_routed_experts")
        ffn_size = size("n_inner" if is_like_gpt2 else "intermediate_size") or 4 * hidden_size
        if num_experts:
            ffn_size = size("moe_intermediate_size") or ffn_size
        shared_size = size("shared_expert_intermediate_size")
        experts_per_token = size("num_experts_per_tok") or 1
        family = str(values.get("model_type"))
        shape = cls(
            hidden_size=hidden_size,
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=size("num_key_value_heads") or num_heads,
            head_dim=size("head_dim") or hidden_size // num_heads,
            active_ffn_size=ffn_size * experts_per_token + shared_size,
            total_ffn_size=ffn_size * (num_experts or 1) + shared_size,
            ffn_matrices=2 if is_like_gpt2 else 3,
            vocab_size=vocab_size,
            is_tied=bool(values.get("tie_word_embeddings")),
            context_length=size("max_position_embeddings", "n_positions") or None,
            num_experts=num_experts,
            experts_per_token=experts_per_token if num_experts else 0,
            routed_ffn_size=ffn_size * num_experts,
            has_fused_blocks=family in _FUSED_FAMILIES,
            has_head_norms=family.startswith("qwen3"),
            tower_parameters=_tower_parameters(config.get("vision_config") or {}, hidden_size),
        )
        return replace(shape, mixer_surplus=shape._mixer_surplus(values))

    def _mixer_surplus(self, values: Mapping[str, Any]) -> int:
        kinds = values.get("layer_types") or ()
        recurrent = sum(kind in ("linear_attention", "mamba", "conv") for kind in kinds)
        if not recurrent:
            return 0
        gates = 0
        if "linear_num_key_heads" in values:  # Gated DeltaNet, beside an attention with a gate.
            keys = values["linear_num_key_heads"] * values["linear_key_head_dim"]
            size = 2 * keys + 3 * values["linear_num_value_heads"] * values["linear_value_head_dim"]
            gates = (len(kinds) - recurrent) * self.num_heads * self.head_dim
        elif "conv" in kinds:
            size = 4 * self.hidden_size
        else:  # Mamba-2
            size = 3 * int(values.get("mamba_expand", 2) * self.hidden_size) + 2 * values.get("mamba_d_state", 128)
        return (recurrent * (size - self._attention_size) + gates) // len(kinds)

    @property
    def layer_parameters(self) -> int:
        """The parameters of one layer, with its two norms."""
        return self.hidden_size * (self._attention_size + self.ffn_matrices * self.total_ffn_size + 2)

    @property
    def expert_parameters(self) -> int:
        """The parameters of one layer's experts, without a shared one."""
        return self.hidden_size * self.ffn_matrices * self.routed_ffn_size

    @property
    def largest_layer_weight(self) -> int:
        """The elements of a layer's largest parameter. All experts have their gates and inputs in a single one."""
        dense_size = max(self.total_ffn_size - self.routed_ffn_size, self.num_heads * self.head_dim)
        return self.hidden_size * max(dense_size, 2 * self.routed_ffn_size)

    @property
    def table_parameters(self) -> int:
        """The parameters of the embedding, or equally of the head."""
        return self.vocab_size * self.hidden_size

    @property
    def both_tables_parameters(self) -> int:
        """The parameters of the embedding and the head together."""
        return self.table_parameters * (1 if self.is_tied else 2)

    @property
    def parameters(self) -> int:
        learns_positions = self.ffn_matrices == 2  # GPT-2 does.
        positions = (self.context_length or 0) if learns_positions else 0
        positions_and_final_norm = (positions + 1) * self.hidden_size
        outside_layers = self.both_tables_parameters + positions_and_final_norm + self.tower_parameters
        return self.num_layers * self.layer_parameters + outside_layers

    def adapter_parameters(self, rank: int, tp: int = 1) -> int:
        """Return the parameters of a LoRA adapter on every linear layer, on one of `tp` tensor ranks.

        Each layer has hidden_size on one side, and only the other is split.
        """
        other_sides = (self._attention_size + self.ffn_matrices * self.active_ffn_size) // tp
        return self.num_layers * rank * (7 * self.hidden_size + other_sides)

    def training_flops(self, length: int) -> int:
        """Return the FLOPs for each token as the PaLM paper counts them: no recomputation, and no causal saving."""
        active_layer = self.hidden_size * (self._attention_size + self.ffn_matrices * self.active_ffn_size)
        active_parameters = self.num_layers * active_layer + self.table_parameters
        attention_flops = 12 * self.num_layers * self.num_heads * self.head_dim * length
        return 6 * active_parameters + attention_flops

    @property
    def _attention_size(self) -> int:
        """The widths of the query, key, value and output projections together, on their side of the heads."""
        return 2 * (self.num_heads + self.num_kv_heads) * self.head_dim + self.mixer_surplus


def _tower_parameters(vision: Mapping[str, Any], text_width: int) -> int:
    width = vision.get("hidden_size", 0)
    layer = width * (4 * width + 2 * vision.get("intermediate_size", 4 * width))
    projector = 4 * width * (4 * width + text_width)
    return (vision.get("depth") or vision.get("num_hidden_layers", 0)) * layer + projector


def find_shape(model: ModelConfig, may_ask_hub: bool) -> Shape | None:
    """Return the model's shape without importing transformers, or None if its config cannot be had in time."""
    config = find_config(model, may_ask_hub)
    return Shape.of(config) if config else None


def find_config(model: ModelConfig, may_ask_hub: bool) -> dict[str, Any] | None:
    """Return the values of the model's config.json with their overrides, or None if they cannot be had in time."""
    if not model.path:
        return {"vocab_size": DEFAULT_VOCAB_SIZE, **model.shape, **model.config}
    found: list[Mapping[str, Any]] = []

    def read() -> None:
        with contextlib.suppress(Exception):  # The run itself will say what is wrong with the model.
            found.append(_read_config(model, may_ask_hub))

    thread = threading.Thread(target=read, daemon=True)  # The hub's client may retry for minutes.
    thread.start()
    thread.join(HUB_SECONDS)
    return {**found[0], **model.config} if found else None


def _read_config(model: ModelConfig, may_ask_hub: bool) -> Mapping[str, Any]:
    folder = Path(model.path).expanduser()
    if folder.is_dir():
        return json.loads((folder / "config.json").read_text())
    if model.path in _KNOWN_CONFIGS:
        return _KNOWN_CONFIGS[model.path]
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(model.path, "config.json", revision=model.revision, local_files_only=not may_ask_hub)
    return json.loads(Path(path).read_text())
