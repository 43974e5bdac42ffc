"""A model's files: fetched once, and read as cheaply as each question allows."""

import functools
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from trainers.config.errors import ConfigError, brief
from trainers.config.schema import ModelConfig
from trainers.devices import Device
from trainers.models.causal_lm import CausalLM
from trainers.models.paths import choose_path

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py"]
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that a repository has


class ModelSource:
    """The config and tokenizer are read at once, so that data is checked before weights are fetched."""

    def __init__(self, settings: ModelConfig, lock: Path) -> None:
        self._settings, self._lock = settings, FileLock(lock)
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self._folder = self._fetch("model.path", settings.path, _SMALL_FILES)
        self.config = self._read_config()
        self.tokenizer = self._read_tokenizer()

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if length and length > 0 else None

    @property
    def vocabulary(self) -> int:
        return self.config.get_text_config().vocab_size

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every token that any of the model's files calls an end of sequence."""
        holders = [self.tokenizer, self.config.get_text_config()]
        if (self._folder / "generation_config.json").exists():
            holders.append(GenerationConfig.from_pretrained(self._folder))
        found = [getattr(holder, "eos_token_id", None) for holder in holders]
        return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))

    def load(self, device: Device, temperature: float, longest: int) -> CausalLM:
        """The model in fp32, for sequences of up to `longest` tokens. An engine then sets its precision."""
        path = self._settings.path
        for pattern in _WEIGHTS:
            if any(self._fetch("model.path", path, [pattern]).glob(pattern)):
                break
        try:
            stock, report = AutoModelForCausalLM.from_pretrained(
                self._folder, config=self.config, dtype=torch.float32, output_loading_info=True, **self._trust
            )
        except Exception as error:  # damaged or ill-fitting files surface as many types
            raise ConfigError(f"Cannot load model.path={path} as a causal LM ({brief(error)}).") from error
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"model.path={path} lacks {len(missing)} weights of a causal LM, such as {missing[0]}. "
                "Check the path and model.config."
            )
        model = choose_path(stock.to(device.place), temperature, longest)
        if self._settings.gradient_checkpointing:
            model.checkpoint_layers()
        return model

    def _fetch(self, key: str, name: str, patterns: list[str]) -> Path:
        if (folder := Path(name).expanduser()).is_dir():
            return folder
        if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise ConfigError(f"{key}={name} is not a folder. Give a model's folder, or a hub id.")
        try:
            with self._lock:  # the first rank downloads, and the others find the files in the cache
                return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
        except Exception as error:  # the hub's client and the network share no base class
            raise ConfigError(
                f"{key}={name} is not a folder, and the hub does not serve it ({brief(error)}). "
                "Check the spelling and the connection; a gated model needs HF_TOKEN."
            ) from error

    def _read_config(self) -> Any:
        try:
            config = AutoConfig.from_pretrained(self._folder, **self._trust)
            if unknown := [key for key in self._settings.config if not hasattr(config, key)]:
                raise ConfigError(f"model.config.{unknown[0]} is not in this model's config. See its config.json.")
            return AutoConfig.from_pretrained(self._folder, **self._settings.config, **self._trust)
        except ConfigError:
            raise
        except Exception as error:  # a config class validates with errors of its own
            raise ConfigError(
                f"model.path={self._settings.path} has no usable config.json ({brief(error)}). "
                "Give a model in the transformers format; one with its own code needs model.trust_remote_code=true."
            ) from error

    def _read_tokenizer(self) -> Any:
        name = self._settings.tokenizer
        folder = self._fetch("model.tokenizer", name, _SMALL_FILES) if name else self._folder
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, **self._trust)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary")
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ConfigError(
                f"{name or self._settings.path} has no usable tokenizer ({brief(error)}). Set model.tokenizer."
            ) from error
        return tokenizer
