"""A LoRA adapter apart from any model: new from the config, or read from a PEFT folder or a bare file."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.pytorch_utils import Conv1D

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import LoraConfig
from trainers.models.files import ModelFiles

log = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
_KEY = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.(lora_[AB])(?:\.[^.]+)?\.weight")
_SCALE_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora")


@dataclass(frozen=True)
class Adapter:
    layers: list[str]  # by their full names
    settings: dict[str, Any]  # for PEFT's LoraConfig
    weights: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)  # by layer, and lora_A or lora_B
    label: str = "model.lora"
    files: ModelFiles | None = None
    base: str | None = None  # the name and the fingerprint of the model that it was trained on, if known
    base_fingerprint: str | None = None

    def misfit(self, problem: str) -> ConfigError:
        was = f" It was trained on {self.base}." if self.base else ""
        return ConfigError(f"{self.label} is for another base model: {problem}.{was} Set model.path to its base.")

    def check_base(self, path: str, fingerprint: str | None) -> None:
        """For a base of the right shape. A name proves little, since one model goes by many."""
        if self.base_fingerprint and fingerprint:
            if self.base_fingerprint != fingerprint:
                raise self.misfit("this one has the same shape, but other weights")
        elif self.base and Path(self.base).name != Path(path).name:
            log.warning(f"{self.label} was trained on {self.base}. Check that model.path={path} is the same model.")


def linear_layers(stock: Any) -> dict[str, torch.nn.Module]:
    """Those that an adapter can take: all but the head, and routers, which return more than their product."""
    head = stock.get_output_embeddings()
    layers = {name: m for name, m in stock.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)}
    return {name: m for name, m in layers.items() if m is not head and "Router" not in type(m).__name__}


def new_adapter(settings: LoraConfig, stock: Any, rank: int | None = None) -> Adapter:
    layers = list(linear_layers(stock))
    if settings.targets:
        matches = {
            target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in settings.targets
        }
        if unmatched := [target for target, found in matches.items() if not found]:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise ConfigError(f"model.lora.targets: `{unmatched[0]}` matches no linear layer. Choose from {kinds}.")
        layers = sorted({name for found in matches.values() for name in found})
    rank = rank or settings.rank
    return Adapter(layers, {"r": rank, "lora_alpha": _alpha(settings, rank)})


def read_adapter(settings: LoraConfig, open_files: Callable[[str, str], ModelFiles]) -> Adapter:
    """Its layers and ranks come from the tensors, which every form has."""
    label, path, files = f"model.lora.init={settings.init}", Path(str(settings.init)).expanduser(), None
    if path.suffix != ".safetensors":
        files = open_files("model.lora.init", str(settings.init))
        path = files.fetch([WEIGHTS_FILE]) / WEIGHTS_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        beside = path.with_name(CONFIG_FILE)
        has_config = path.name == WEIGHTS_FILE and beside.exists()
        recorded = json.loads(beside.read_text() if has_config else metadata.get(CONFIG_FILE, "{}"))
    except (OSError, SafetensorError, ValueError) as error:
        raise ConfigError(f"Cannot read {label} ({brief(error)}). Give a PEFT folder or a safetensors file.") from None

    weights = {}
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)) or tensor.ndim != 2:
            raise ConfigError(f"{label} has `{key}`, which is no LoRA weight of a linear layer. Merge it with PEFT.")
        if (match[1], match[2]) in weights:
            raise ConfigError(f"{label} holds more than one adapter, as at `{key}`. Save the one you want by itself.")
        weights[match[1], match[2]] = tensor
    ranks = {layer: len(tensor) for (layer, side), tensor in weights.items() if side == "lora_A"}
    if not ranks or len(weights) != 2 * len(ranks) or any((layer, "lora_B") not in weights for layer in ranks):
        raise ConfigError(f"{label} is incomplete: each layer needs a lora_A and a lora_B.")
    # These rewrite the base when they are made, or act on some tokens only.
    start = str(recorded.get("init_lora_weights"))
    if recorded.get("alora_invocation_tokens") or start.startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        raise ConfigError(f"{label} is a variant of LoRA that does not add to the plain base. Merge it with PEFT.")
    rank = Counter(ranks.values()).most_common(1)[0][0]
    if settings.rank not in (0, rank):
        raise ConfigError(f"model.lora.rank={settings.rank}, but {label} has rank {rank}. Leave the rank out.")
    pattern = {layer: other for layer, other in ranks.items() if other != rank}
    found = {"r": rank, "rank_pattern": pattern, **_scale(settings, recorded, rank, label)}
    base = recorded.get("base_model_name_or_path")
    return Adapter(list(ranks), found, weights, label, files, base, metadata.get("base_fingerprint"))


def _scale(settings: LoraConfig, recorded: dict[str, Any], rank: int, label: str) -> dict[str, Any]:
    if "lora_alpha" in recorded:
        if settings.alpha not in (None, recorded["lora_alpha"]):
            raise ConfigError(
                f"model.lora.alpha={settings.alpha:g}, but {label} has {recorded['lora_alpha']:g}. Leave it out."
            )
        return {key: recorded[key] for key in _SCALE_KEYS if recorded.get(key)}
    alpha = _alpha(settings, rank)
    if settings.alpha is None:
        log.warning(
            f"{label} does not record its alpha, so {alpha} is assumed. If it had another, set model.lora.alpha."
        )
    return {"lora_alpha": alpha}


def _alpha(settings: LoraConfig, rank: int) -> float:
    return settings.alpha or 2 * rank
