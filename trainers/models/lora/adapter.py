"""A LoRA adapter apart from any model, and which layers a new one takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError
from trainers.config.schema import LoraConfig
from trainers.models.hf.files import ModelFiles
from trainers.models.multimodal import tower_modules


@dataclass(frozen=True)
class Base:
    """What an adapter records of the model that it was trained on. Other tools' adapters record less."""

    name: str | None = None  # a hub id or a folder
    revision: str | None = None  # its commit
    is_pinned: bool = False  # That commit was asked for, so it need not be the one that the name alone gives.
    fingerprint: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of its config
    vocabulary: int = 0  # if it was resized

    def find_fingerprint(self, open_files: Callable[..., ModelFiles]) -> str | None:
        """Return the recorded one, or else that of the model that it names, if that can be had."""
        if self.fingerprint or not self.name:
            return self.fingerprint
        try:
            files = open_files("the adapter's base", self.name, revision=self.revision)
            files.fetch_first_layer()
            return files.fingerprint()
        except (ConfigError, OSError, SafetensorError):
            return None


@dataclass(frozen=True)
class Adapter:
    layers: list[str]  # by their full names
    settings: dict[str, Any]  # for PEFT's LoraConfig
    weights: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by layer, and lora_A or lora_B
    tables: dict[str, Tensor] = field(default_factory=dict)  # whole parameters of the head and the embedding
    rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # of those parameters, with their tokens
    label: str = "model.lora"
    files: ModelFiles | None = None
    base: Base = field(default_factory=Base)
    dropout: float = 0.0  # that it was trained with

    @property
    def token_ids(self) -> set[int]:
        return {token for token_ids, _ in self.rows.values() for token in token_ids}

    def check_base(self, path: str, fingerprint: str | None, open_files: Callable[..., ModelFiles]) -> None:
        """For a model of the right shape. One model goes by many names, so they decide only where weights cannot."""
        if not self.base.fingerprint and self.base.name == path:
            return
        fix = "Set model.path to its base, or vouch for this one with model.lora.trust_base=true."
        own = self.base.find_fingerprint(open_files)
        if own and fingerprint:
            if own != fingerprint:
                raise self.misfit(f"model.path={path} has the same shape, but other weights", fix)
        elif self.base.name and _last_part(self.base.name) != _last_part(path):
            raise self.misfit(f"model.path={path} has another name, and the two could not be compared", fix)

    def misfit(self, problem: str, fix: str = "Set model.path to its base.") -> ConfigError:
        was = f" It was trained on {self.base.name}." if self.base.name else ""
        return ConfigError(f"{self.label} is for another base model: {problem}.{was} {fix}")


def linear_layers(hf_model: Any) -> dict[str, torch.nn.Module]:
    """Those that an adapter can take: all but the head, and routers, which return more than their product."""
    head = hf_model.get_output_embeddings()
    layers = {name: m for name, m in hf_model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)}
    return {name: m for name, m in layers.items() if m is not head and "Router" not in type(m).__name__}


def new_adapter(settings: LoraConfig, hf_model: Any, with_towers: bool, rank: int | None = None) -> Adapter:
    spared = set() if with_towers else tower_modules(hf_model)
    layers = [name for name in linear_layers(hf_model) if name not in spared]
    if settings.targets:
        matches = {
            target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in settings.targets
        }
        if unmatched := [target for target, found in matches.items() if not found]:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise ConfigError(f"model.lora.targets: `{unmatched[0]}` matches no linear layer. Choose from {kinds}.")
        layers = sorted({name for found in matches.values() for name in found})
    rank = rank or settings.rank
    return Adapter(layers, {"r": rank, "lora_alpha": alpha_for(settings, rank)})


def alpha_for(settings: LoraConfig, rank: int) -> float:
    return settings.alpha or 2 * rank


def _last_part(name: str) -> str:
    """Return the part of a model's name that a mirror or a downloaded copy keeps."""
    in_hub_cache = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+/?$", name)
    return (in_hub_cache[1] if in_hub_cache else Path(name).name).casefold()
