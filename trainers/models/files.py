"""A transformers model's files: fetched once, and read as cheaply as each question allows."""

import hashlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer

from trainers.config.errors import ConfigError, brief
from trainers.data.cache import Cache

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that a repository has


class ModelFiles:
    """The folder or hub id that the config has under `key`."""

    def __init__(self, key: str, name: str, cache: Cache, trust_remote_code: bool) -> None:
        self.label, self._name, self._cache = f"{key}={name}", name, cache
        self.trust_remote_code, self._trust = trust_remote_code, {"trust_remote_code": trust_remote_code}
        self.folder = self.fetch(_SMALL_FILES)

    def fetch(self, patterns: list[str]) -> Path:
        if (folder := Path(self._name).expanduser()).is_dir():
            if (folder / "summary.json").exists() and not any(folder.glob("*config.json")):
                raise ConfigError(f"{self.label} is a run's folder. What it trained is in {folder / 'final'}.")
            return folder
        if folder.exists() or self._name.startswith(("/", ".", "~")) or self._name.count("/") > 1:
            raise ConfigError(f"{self.label} is not a folder. Give a model's folder, or a hub id.")
        return self._cache.fetch(["model", self._name, patterns], lambda: self._download(patterns))

    def fetch_weights(self) -> None:
        for pattern in _WEIGHTS:
            if any(self.fetch([pattern]).glob(pattern)):
                return

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self._name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's client and the network share no base class
            raise ConfigError(
                f"{self.label} is not a folder, and the hub does not serve it ({brief(error)}). "
                "Check the spelling and the connection; a gated model needs HF_TOKEN, and a node with no internet "
                "needs `python -m trainers prepare` first."
            ) from error

    def config(self, overrides: Mapping[str, Any]) -> Any:
        """Messages name the overrides from here on, since they may be what does not fit."""
        if (self.folder / "adapter_config.json").exists() and not (self.folder / "config.json").exists():
            base = json.loads((self.folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
            raise ConfigError(f"{self.label} is an adapter. Write model.path={base} model.lora.init={self._name}.")
        if overrides:
            self.label += f" with model.config={dict(overrides)}"
        try:
            config = AutoConfig.from_pretrained(self.folder, **self._trust)
            if unknown := [key for key in overrides if not hasattr(config, key)]:
                raise ConfigError(f"model.config.{unknown[0]} is not in this model's config. See its config.json.")
            nested = {key: own for key in overrides if isinstance(own := getattr(config, key), dict)}
            merged = {
                key: nested[key] | value if key in nested and value else value for key, value in overrides.items()
            }
            return AutoConfig.from_pretrained(self.folder, **merged, **self._trust)
        except ConfigError:
            raise
        except Exception as error:  # a config class validates with errors of its own
            raise ConfigError(
                f"{self.label} has no usable config.json ({brief(error)}). "
                "Give a model in the transformers format; one with its own code needs model.trust_remote_code=true."
            ) from error

    def tokenizer(self, fix: str = "Set model.tokenizer.") -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, **self._trust)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary")
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ConfigError(f"{self.label} has no usable tokenizer ({brief(error)}). {fix}") from error
        return tokenizer

    def weights(self, loader: Any, kind: str, optional: Collection[str] = (), **options: Any) -> Any:
        """The model, by one of the Auto classes. No weight but the `optional` ones may be left random."""
        self.fetch_weights()
        try:
            model, report = loader.from_pretrained(self.folder, output_loading_info=True, **options, **self._trust)
        except Exception as error:  # damaged or ill-fitting files surface as many types
            raise ConfigError(f"Cannot load {self.label} as {kind} ({brief(error)}).") from error
        if missing := sorted(set(report["missing_keys"]) - set(optional)):
            raise ConfigError(f"{self.label} is not {kind}: its files lack {missing[0]}.")
        return model

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """By name, each read only as far as it is sliced. There are none unless safetensors have been fetched."""
        for path in self._shards("model.safetensors"):
            file = safe_open(path, "pt")
            yield from ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118

    def pickled_tensors(self) -> dict[str, Any]:
        """Those of the older format, mapped and not read."""
        shards = [
            torch.load(p, "cpu", weights_only=True, mmap=zipfile.is_zipfile(p))
            for p in self._shards("pytorch_model.bin")
        ]
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def _shards(self, name: str) -> list[Path]:
        if (self.folder / name).exists():
            return [self.folder / name]
        index = self.folder / f"{name}.index.json"
        files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ()
        return [self.folder / file for file in sorted(files)] if any((self.folder / f).exists() for f in files) else []

    def fingerprint(self) -> str | None:
        """Tells two models of one shape apart by their first layer, however it is named, sharded or typed."""
        rows = [
            tensor[:1].bfloat16().float().numpy().tobytes()
            for name, tensor in self.tensors()
            if ".0." in name and "experts" not in name and len(tensor.get_shape()) == 2
        ]
        return hashlib.sha256(b"".join(sorted(rows))).hexdigest()[:16] if rows else None


def sentencepiece_tokenizer(path: Path) -> Any:
    """From a bare tokenizer.model, as Llama reads it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            shutil.copy(path, Path(folder) / "tokenizer.model")
            tokenizer = LlamaTokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ConfigError(f"model.tokenizer={path} is no SentencePiece model ({brief(error)}).") from error
    tokenizer.vocab_file = None  # or saving would look for it there
    return tokenizer


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None
