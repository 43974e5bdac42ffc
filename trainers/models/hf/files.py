"""A transformers model's files: fetched once, and read as cheaply as each question allows."""

import hashlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer

from trainers.config.errors import ConfigError, brief
from trainers.models.hf import overrides
from trainers.models.hf.hub import Hub

PICKLED = "pytorch_model.bin"


class ModelFiles:
    """The folder or hub id that the config has under `key`."""

    def __init__(self, key: str, name: str, hub: Hub, trust_remote_code: bool, revision: str | None = None) -> None:
        self.label, self._key, self._name, self._hub = f"{key}={name}", key, name, hub
        self.trust_remote_code, self._trust = trust_remote_code, {"trust_remote_code": trust_remote_code}
        # The trained model's stop tokens must not depend on what a node happens to have cached.
        needed = ["generation_config.json"] if key == "model.path" else []
        self.folder = hub.open(self.label, name, revision, needed)
        self._weights_file = "model.safetensors"
        if (self.folder / "summary.json").exists() and not any(self.folder.glob("*config.json")):
            raise ConfigError(f"{self.label} is a run's folder. What it trained is in {self.folder / 'final'}.")

    def fetch(self, patterns: list[str], files: Sequence[str] = ()) -> Path:
        return self._hub.fetch(self.label, self._name, patterns, files)

    def fetch_weights(self) -> None:
        """Fetch the first kind that the repository has."""
        for pattern, name in (("model*.safetensors", self._weights_file), ("pytorch_model*.bin", PICKLED)):
            self.fetch([pattern], self._indexed(name) or [name])
            if self.shards(name):
                return

    def fetch_first_layer(self) -> None:
        """Fetch only what the fingerprint reads."""
        self.fetch([], self._indexed(self._weights_file, _is_in_first_layer) or [self._weights_file])

    def config(self, changes: Mapping[str, Any]) -> Any:
        """Messages name the changes from here on, since they may be what does not fit."""
        self._refuse_adapter()
        if changes:
            self.label = f"{self._key}={self._name} with model.config={dict(changes)}"
        try:
            config = AutoConfig.from_pretrained(self.folder, **self._trust)
            config = AutoConfig.from_pretrained(self.folder, **overrides.complete(config, changes), **self._trust)
        except ConfigError:
            raise
        except Exception as error:  # a config class validates with errors of its own
            raise ConfigError(
                f"{self.label} has no usable config.json ({brief(error)}). "
                "Give a model in the transformers format; one with its own code needs model.trust_remote_code=true."
            ) from error
        if getattr(config, "transformers_weights", None):
            self._weights_file = config.transformers_weights.removesuffix(".index.json")
        return config

    def _refuse_adapter(self) -> None:
        """An adapter of ours may have a config too, and its base's weights in a subfolder."""
        if not (self.folder / "adapter_config.json").exists():
            return
        if not (self.folder / "config.json").exists() or any("/" in file for file in self._indexed(self._weights_file)):
            base = json.loads((self.folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
            raise ConfigError(f"{self.label} is an adapter. Write model.path={base} model.lora.init={self._name}.")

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

    def tensors(self, is_wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, Any]]:
        """By name, each read only as far as it is sliced. There are none unless safetensors have been fetched."""
        for path in self.shards(is_wanted=is_wanted):
            file = safe_open(path, "pt")
            yield from ((name, file.get_slice(name)) for name in filter(is_wanted, file.keys()))

    def pickled_tensors(self) -> dict[str, Any]:
        """Those of the older format, mapped and not read."""
        shards = [torch.load(p, "cpu", weights_only=True, mmap=zipfile.is_zipfile(p)) for p in self.shards(PICKLED)]
        return {name: tensor for shard in shards for name, tensor in shard.items()}

    def shards(self, name: str | None = None, is_wanted: Callable[[str], bool] = bool) -> list[Path]:
        """Return the weights' file of that name, by default the safetensors, or else the files that its index names."""
        name = name or self._weights_file
        if (self.folder / name).exists():
            return [self.folder / name]
        paths = [self.folder / file for file in self._indexed(name, is_wanted)]
        return paths if any(path.exists() for path in paths) else []

    def _indexed(self, name: str, is_wanted: Callable[[str], bool] = bool) -> list[str]:
        index = self.folder / f"{name}.index.json"
        if not index.exists():
            return []
        try:
            places = json.loads(index.read_bytes())["weight_map"]
        except (ValueError, LookupError) as error:
            raise ConfigError(f"Cannot load {self.label}: {index.name} is damaged ({brief(error)}).") from None
        return sorted({file for tensor, file in places.items() if is_wanted(tensor)})

    def fingerprint(self) -> str | None:
        """Tells two models of one shape apart by their first layer, however it is named, sharded or typed."""
        matrices = [tensor for _, tensor in self.tensors(_is_in_first_layer) if len(tensor.get_shape()) == 2]
        rows = [matrix[:1].bfloat16().float().numpy().tobytes() for matrix in matrices]
        return hashlib.sha256(b"".join(sorted(rows))).hexdigest()[:16] if rows else None


def _is_in_first_layer(name: str) -> bool:
    return ".0." in name and "experts" not in name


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
