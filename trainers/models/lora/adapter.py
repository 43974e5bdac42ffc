"""A LoRA adapter apart from any model, and which layers a new one takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError
from trainers.config.schema import LoraConfig
from trainers.models.hf.files import ModelFiles
from trainers.models.vision.towers import tower_module_names


@dataclass(frozen=True)
class BaseRecord:
    """What an adapter records of the model that it was trained on. Other tools' adapters record less."""

    name: str | None = None  # a hub id or a folder
    revision: str | None = None  # its commit
    is_pinned: bool = False  # That commit was asked for, so it need not be the one that the name alone gives.
    fingerprint: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of its config
    vocabulary: int = 0  # if it was resized

    def find_fingerprint(self, open_files: Callable[..., ModelFiles]) -> str | None:
        """Return the recorded fingerprint, or else that of the named model, if that can be had."""
        if self.fingerprint or not self.name:
            return self.fingerprint
        try:
            files = open_files("the adapter's base", self.name, revision=self.revision)
            files.fetch_first_layer()
            return files.fingerprint()
        except (ConfigError, OSError, SafetensorError):
            return None


class TokenRows(NamedTuple):
    """Some tokens' rows of the embedding or the head."""

    token_ids: list[int]
    rows: Tensor  # [tokens, width]


@dataclass(frozen=True)
class Adapter:
    """The layers to adapt and PEFT's settings for them. One that was read from files also has its tensors."""

    layers: list[str]  # by their full names
    peft_settings: dict[str, Any]  # for PEFT's LoraConfig
    weights: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by layer, and lora_A or lora_B
    embeddings: dict[str, Tensor] = field(default_factory=dict)  # whole parameters of the embedding and the head
    token_rows: dict[str, TokenRows] = field(default_factory=dict)  # by the name of the parameter that they are of
    label: str = "model.lora"  # for messages
    files: ModelFiles | None = None
    base: BaseRecord = field(default_factory=BaseRecord)
    dropout: float = 0.0  # what it was trained with

    @property
    def rank(self) -> int:
        return self.peft_settings["r"]

    @property
    def token_ids(self) -> set[int]:
        """The tokens that it has rows for."""
        return {token_id for rows in self.token_rows.values() for token_id in rows.token_ids}

    def check_base(self, path: str, fingerprint: str | None, open_files: Callable[..., ModelFiles]) -> None:
        """Refuse a model that has the right shape, but is not the one that the adapter was trained on.

        One model goes by many names, so they decide only where the weights cannot be compared.
        """
        if not self.base.fingerprint and self.base.name == path:
            return
        fix = "Set model.path to its base, or vouch for this one with model.lora.trust_base=true."
        base_fingerprint = self.base.find_fingerprint(open_files)
        if base_fingerprint and fingerprint:
            if base_fingerprint != fingerprint:
                raise self.wrong_base_error(f"model.path={path} has the same shape, but other weights", fix)
        elif self.base.name and _short_name(self.base.name) != _short_name(path):
            raise self.wrong_base_error(f"model.path={path} has another name, and the two could not be compared", fix)

    def wrong_base_error(self, problem: str, fix: str = "Set model.path to its base.") -> ConfigError:
        trained_on = f" It was trained on {self.base.name}." if self.base.name else ""
        return ConfigError(f"{self.label} is for another base model: {problem}.{trained_on} {fix}")


def new_adapter(settings: LoraConfig, hf_model: Any, with_towers: bool, rank: int | None = None) -> Adapter:
    """Return an adapter without weights for the layers that model.lora.targets names, by default all that can be."""
    excluded = set() if with_towers else tower_module_names(hf_model)
    layers = [name for name in adaptable_layers(hf_model) if name not in excluded]
    if settings.targets:
        layers = _select_targets(layers, settings.targets)
    rank = rank or settings.rank
    return Adapter(layers, peft_settings={"r": rank, "lora_alpha": alpha_for(settings, rank)})


def adaptable_layers(hf_model: Any) -> dict[str, torch.nn.Module]:
    """Return the linear layers by name, but for the head, and for routers, which return more than their product."""
    head = hf_model.get_output_embeddings()
    layers = {}
    for name, module in hf_model.named_modules():
        is_router = "Router" in type(module).__name__
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and not is_router:
            layers[name] = module
    return layers


def alpha_for(settings: LoraConfig, rank: int) -> float:
    return settings.alpha or 2 * rank


def matches_target(module_name: str, target: str) -> bool:
    """Return whether the name ends in the dotted parts of `target`, which is how PEFT matches them."""
    return f".{module_name}".endswith(f".{target}")


def _select_targets(layers: list[str], targets: list[str]) -> list[str]:
    selected = set()
    for target in targets:
        matches = [name for name in layers if matches_target(name, target)]
        if not matches:
            choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise ConfigError(f"model.lora.targets: `{target}` matches no linear layer. Choose from {choices}.")
        selected.update(matches)
    return sorted(selected)


def _short_name(name: str) -> str:
    """Return the part of a model's name that a mirror or a downloaded copy keeps."""
    in_hub_cache = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+/?$", name)
    short_name = in_hub_cache[1] if in_hub_cache else Path(name).name
    return short_name.casefold()
