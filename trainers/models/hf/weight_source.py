"""Where a stock model's weights come from: its files or a seed, a layer at a time."""

import contextlib
import re
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from trainers.config.errors import ConfigError, brief
from trainers.models.base import with_new_parameters
from trainers.models.hf.files import ModelFiles


def layer_of(name: str) -> str:
    """`model.layers.3` for any tensor of that layer, and nothing for one outside the layers."""
    return found[0] if (found := re.match(r".*?\.\d+(?=\.)", name)) else ""


class WeightSource(ABC):
    def __init__(self, config: Any, label: str, trust_remote_code: bool) -> None:
        self._label = label
        try:
            with init_empty_weights(include_buffers=False):
                hf_model = AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32, trust_remote_code=trust_remote_code
                )
        except Exception as error:  # a model's constructor validates with errors of its own
            raise ConfigError(f"Cannot load {label} as a causal LM ({brief(error)}).") from error
        hf_model.tie_weights()
        self.skeleton = hf_model.eval()

    def build_empty(self, device: torch.device) -> Any:
        """A model that runs, in fp32, on random stand-ins. Its matrices are all views of one buffer."""
        generator = torch.Generator(device).manual_seed(0)
        matrices = [parameter for parameter in self.skeleton.parameters() if parameter.ndim > 1]
        starts = {id(matrix): 64 * index for index, matrix in enumerate(matrices)}
        size = max(starts[id(matrix)] + matrix.numel() for matrix in matrices)
        width = self.skeleton.get_input_embeddings().weight.shape[1]
        noise = torch.empty(size, device=device).normal_(0, width**-0.5, generator=generator)

        def stand_in(old: Tensor) -> Tensor:
            if old.ndim > 1 and old.is_floating_point():
                return noise[starts[id(old)] :][: old.numel()].view(old.shape)
            return torch.empty(old.shape, device=device).uniform_(0.5, 1.0, generator=generator).to(old.dtype)

        hf_model = with_new_parameters(self.skeleton, stand_in)
        for module in hf_model.modules():
            module._buffers = {k: None if v is None else v.to(device, copy=True) for k, v in module._buffers.items()}
        return hf_model

    @abstractmethod
    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """In fp32 and on the CPU: at least the wanted parameters, and the buffers that a model's files hold."""

    def _empty(self) -> Any:
        return with_new_parameters(self.skeleton, torch.empty_like)


class SeededWeights(WeightSource):
    """Each part has a seed of its own, so the weights do not depend on which rank makes which."""

    def __init__(self, config: Any, seed: int) -> None:
        super().__init__(config, "model.shape", trust_remote_code=False)
        self._seed = seed

    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        hf_model, parts = self._empty(), defaultdict(list)
        for name, _ in hf_model.named_parameters():
            parts[layer_of(name) or name.rpartition(".")[0]].append(name)
        for part, names in parts.items():
            if wanted is None or any(name in wanted for name in names):
                module = with_new_parameters(hf_model.get_submodule(part), lambda old: torch.zeros(old.shape))
                with torch.random.fork_rng(devices=[]), torch.no_grad():
                    torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {part}".encode()))
                    module.apply(hf_model._init_weights)
                yield from ((name, value.detach()) for name, value in module.named_parameters(part) if name in names)


class StoredWeights(WeightSource):
    """Opening it checks the names and shapes in the files, and reads no values."""

    def __init__(self, files: ModelFiles, config: Any, optional: Collection[str] = ()) -> None:
        super().__init__(config, files.label, files.trust_remote_code)
        self._files, hf_model = files, self._empty()
        first_names = {parameter: name for name, parameter in hf_model.named_parameters()}
        self._own_name = {name: first_names[p] for name, p in hf_model.named_parameters(remove_duplicate=False)}
        self._mapping = get_model_conversion_mapping(hf_model)
        files.fetch_weights()
        self._keys: dict[str, list[str]] = defaultdict(list)
        with self._reading() as tensors:
            for key in tensors:
                self._keys[layer_of(key)].append(key)
            self._names = {part: set(self._convert(hf_model, tensors, part, "meta")) for part in self._keys}
        found = {self._own_name.get(name, name) for names in self._names.values() for name in names}
        excused = "|".join([*map(re.escape, optional), *(hf_model._keys_to_ignore_on_load_missing or ()), "(?!)"])
        for name in self.skeleton.state_dict():
            if self._own_name.get(name, name) not in found and not re.search(excused, name):
                raise ConfigError(f"{files.label} is not a causal LM: its files lack {name}.")
        self.skeleton._weight_conversions = [one for one in self._mapping if one.was_used()]  # to undo on export

    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        hf_model = self._empty()
        for part, names in self._names.items():
            if wanted is None or any(name not in self._own_name or self._own_name[name] in wanted for name in names):
                with self._reading() as tensors:  # afresh, so that the pages already read are let go
                    values = self._convert(hf_model, tensors, part, "cpu")
                for name in (name for name in list(values) if self._own_name.get(name, name) != name):
                    if not torch.equal(values.setdefault(self._own_name[name], values[name]), values.pop(name)):
                        raise ConfigError(
                            f"{self._label} ties {name} to the embedding, and its files hold two that differ. "
                            "Add model.config.tie_word_embeddings=false."
                        )
                while values:
                    yield values.popitem()

    def _convert(self, hf_model: Any, tensors: dict[str, Any], part: str, device: str) -> dict[str, Tensor]:
        """transformers renames and fuses a part's tensors into the model. They are taken out again."""
        settings = LoadStateDictConfig(device_map={"": device}, dtype=torch.float32, weight_mapping=self._mapping)
        before = hf_model.state_dict(keep_vars=True)
        report, _ = convert_and_load_state_dict_in_model(
            hf_model, {key: tensors[key] for key in self._keys[part]}, settings
        )
        for name, found, expected in sorted(report.mismatched_keys):
            raise ConfigError(
                f"Cannot load {self._label}: {name} is {list(found)}, and its config says {list(expected)}."
            )
        for name in report.conversion_errors:
            raise ConfigError(f"Cannot load {self._label}: its files do not add up to {name}.")
        values = {}
        for name, tensor in hf_model.state_dict(keep_vars=True).items():
            if tensor is not before[name]:
                values[name] = tensor.detach()
                holder, _, leaf = name.rpartition(".")
                setattr(hf_model.get_submodule(holder), leaf, before[name])
        return values

    @contextlib.contextmanager
    def _reading(self) -> Iterator[dict[str, Any]]:
        try:
            if not (tensors := dict(self._files.tensors()) or self._files.pickled_tensors()):
                raise FileNotFoundError("there is no model.safetensors or pytorch_model.bin")
            yield tensors
        except ConfigError:
            raise
        except Exception as error:  # damaged or ill-fitting files surface as many types
            raise ConfigError(f"Cannot load {self._label} as a causal LM ({brief(error)}).") from error
