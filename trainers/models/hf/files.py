"""A transformers model's files: fetched once, and read as cheaply as each question allows."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import get_checkpoint_shard_files

from trainers.config.errors import ConfigError, brief
from trainers.models.hf import overrides
from trainers.models.hf.hub import Hub
from trainers.planning.shape import Shape

PICKLED_WEIGHTS = "pytorch_model.bin"

TensorFilter = Callable[[str], bool]  # says by its name whether a tensor is wanted


def _any_tensor(name: str) -> bool:
    return True


def _is_in_first_layer(name: str) -> bool:
    return ".0." in name and "experts" not in name


class ModelFiles:
    """The files of the folder or hub id `name`, which the config has under `key`. Opening it fetches no weights."""

    def __init__(self, key: str, name: str, hub: Hub, trust_remote_code: bool, revision: str | None = None) -> None:
        self.label = f"{key}={name}"  # for messages
        self.trust_remote_code = trust_remote_code
        self._key = key
        self._name = name
        self._hub = hub
        self._weights_file = "model.safetensors"  # A config may name another.
        # The trained model's stop tokens must not depend on what a node happens to have cached.
        required = ["generation_config.json"] if key == "model.path" else []
        self.folder = hub.open(self.label, name, revision, required)
        if self.has("summary.json") and not any(self.folder.glob("*config.json")):
            raise ConfigError(f"{self.label} is a run's folder. What it trained is in {self.folder / 'final'}.")

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).exists()

    def fetch(self, patterns: list[str], files: Sequence[str] = ()) -> Path:
        """Return the folder, once it has what matches `patterns`, and those of the `files` that exist."""
        return self._hub.fetch(self.label, self._name, patterns, files)

    def fetch_weights(self) -> None:
        """Fetch the safetensors, or the pickled weights of a repository that has none."""
        for pattern, name in (("model*.safetensors", self._weights_file), ("pytorch_model*.bin", PICKLED_WEIGHTS)):
            self.fetch([pattern], self._files_in_index(name) or [name])
            if self.shards(name):
                return

    def fetch_first_layer(self) -> None:
        """Fetch only what `fingerprint` reads."""
        self.fetch([], self._files_in_index(self._weights_file, _is_in_first_layer) or [self._weights_file])

    def config(self, changes: Mapping[str, Any]) -> Any:
        """Return the config with these overrides. Later messages name them, since they may be what does not fit."""
        self._refuse_adapter()
        if changes:
            self.label = f"{self._key}={self._name} with model.config={dict(changes)}"
        try:
            stored = AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            options = overrides.complete(stored, changes)
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code, **options)
        except ConfigError:
            raise
        except Exception as error:  # A config class validates with errors of its own.
            raise ConfigError(
                f"{self.label} has no usable config.json ({brief(error)}). "
                "Give a model in the transformers format; one with its own code needs model.trust_remote_code=true."
            ) from error
        if getattr(config, "transformers_weights", None):
            self._weights_file = config.transformers_weights.removesuffix(".index.json")
        return config

    def shape(self) -> Shape | None:
        return Shape.of(self.config({}).to_dict())

    def tokenizer(self, fix: str = "Set model.tokenizer.") -> Any:
        """Return the tokenizer. `fix` ends the message if there is none."""
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary")
            if not tokenizer.chat_template and self.has("chat_template.json"):  # It is the processor's.
                tokenizer.chat_template = json.loads((self.folder / "chat_template.json").read_bytes())["chat_template"]
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ConfigError(f"{self.label} has no usable tokenizer ({brief(error)}). {fix}") from error
        return tokenizer

    def load_model(self, auto_class: Any, kind: str, optional: Collection[str] = (), **options: Any) -> Any:
        """Load the whole model, which messages call `kind`. No weight but the `optional` ones may be left random."""
        self.fetch_weights()
        try:
            model, report = auto_class.from_pretrained(
                self.folder, output_loading_info=True, trust_remote_code=self.trust_remote_code, **options
            )
        except Exception as error:  # Damaged or ill-fitting files surface as many types.
            raise ConfigError(f"Cannot load {self.label} as {kind} ({brief(error)}).") from error
        missing = set(report["missing_keys"]) - set(optional)
        if missing:
            raise ConfigError(f"{self.label} is not {kind}: its files lack {min(missing)}.")
        return model

    def lazy_tensors(self, is_wanted: TensorFilter = _any_tensor) -> Iterator[tuple[str, Any]]:
        """Yield the tensors of the safetensors that have been fetched. Each is read only as far as it is sliced."""
        for path in self.shards(is_wanted=is_wanted):
            file = safe_open(path, "pt")
            for name in filter(is_wanted, file.keys()):
                yield name, file.get_slice(name)

    def pickled_tensors(self) -> dict[str, Tensor]:
        """Return the tensors of the older format, mapped into memory. Nothing else is unpickled."""
        tensors = {}
        for path in self.shards(PICKLED_WEIGHTS):
            tensors.update(load_state_dict(str(path), weights_only=True))
        return tensors

    def shards(self, name: str | None = None, is_wanted: TensorFilter = _any_tensor) -> list[Path]:
        """Return the weights' file of that name, by default the safetensors, or else the files that its index names."""
        name = name or self._weights_file
        if self.has(name):
            return [self.folder / name]
        paths = [self.folder / file for file in self._files_in_index(name, is_wanted)]
        return paths if any(path.exists() for path in paths) else []

    def fingerprint(self) -> str | None:
        """Return a hash that tells two models of one shape apart, however their files are named, sharded or typed."""
        first_rows = []
        for _, tensor in self.lazy_tensors(_is_in_first_layer):
            if len(tensor.get_shape()) == 2:
                first_rows.append(tensor[:1].bfloat16().float().numpy().tobytes())
        if not first_rows:
            return None
        return hashlib.sha256(b"".join(sorted(first_rows))).hexdigest()[:16]

    def _files_in_index(self, name: str, is_wanted: TensorFilter = _any_tensor) -> list[str]:
        """Return the files that hold the wanted tensors, by the index of the weights' file `name`, if it has one."""
        index = self.folder / f"{name}.index.json"
        if not index.exists():
            return []
        try:
            _, metadata = get_checkpoint_shard_files(str(self.folder), str(index))
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"Cannot load {self.label}: {index.name} is damaged ({brief(error)}).") from None
        return sorted({file for tensor, file in metadata["weight_map"].items() if is_wanted(tensor)})

    def _refuse_adapter(self) -> None:
        if not self.has("adapter_config.json"):
            return
        # An adapter of ours may have a config too, and then has its base's weights in a subfolder.
        if not self.has("config.json") or any("/" in file for file in self._files_in_index(self._weights_file)):
            if self._key in ("algo.teacher", "algo.reference_path"):
                raise ConfigError(
                    f"{self.label} is an adapter. Give its final/merged/, which model.lora.merge=true adds to its run."
                )
            base = json.loads((self.folder / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
            raise ConfigError(f"{self.label} is an adapter. Write model.path={base} model.lora.init={self._name}.")


def context_length(config: Any) -> int | None:
    """Return the longest sequence that the model takes, if its config says."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None
