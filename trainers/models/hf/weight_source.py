"""Where a stock model's weights come from, a layer at a time: from its files, or from a seed."""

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

PLACEHOLDER_STRIDE = 64  # Each placeholder matrix starts this much further into the noise, so that no two are equal.


def layer_prefix(name: str) -> str:
    """Return `model.layers.3` for any tensor of that layer, and an empty string for one outside the layers."""
    match = re.match(r".*?\.\d+(?=\.)", name)
    return match[0] if match else ""


class WeightSource(ABC):
    """Gives a model's weights apart from the model. `skeleton` is that model, with parameters on the meta device."""

    def __init__(
        self, config: Any, label: str, trust_remote_code: bool, auto_class: Any = AutoModelForCausalLM
    ) -> None:
        self._label = label
        try:
            with init_empty_weights(include_buffers=False):
                hf_model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        except Exception as error:  # A model's constructor validates with errors of its own.
            raise ConfigError(f"Cannot load {label} as a causal LM ({brief(error)}).") from error
        hf_model.tie_weights()
        self.skeleton = hf_model.eval()

    @abstractmethod
    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield at least the wanted parameters, by default all, and the stored buffers, in fp32 on the CPU."""

    def build_empty(self, device: torch.device) -> Any:
        """Return a model that runs, in fp32, on random placeholders. Its matrices are all views of one tensor."""
        generator = torch.Generator(device).manual_seed(0)
        matrices = [parameter for parameter in self.skeleton.parameters() if parameter.ndim > 1]
        starts = {id(matrix): PLACEHOLDER_STRIDE * index for index, matrix in enumerate(matrices)}
        size = max(starts[id(matrix)] + matrix.numel() for matrix in matrices)
        width = self.skeleton.get_input_embeddings().weight.shape[1]
        noise = torch.empty(size, device=device).normal_(std=width**-0.5, generator=generator)

        def placeholder(parameter: Tensor) -> Tensor:
            if parameter.ndim > 1 and parameter.is_floating_point():
                start = starts[id(parameter)]
                return noise[start : start + parameter.numel()].view(parameter.shape)
            values = torch.empty(parameter.shape, device=device).uniform_(0.5, 1.0, generator=generator)
            return values.to(parameter.dtype)

        hf_model = with_new_parameters(self.skeleton, placeholder)
        for module in hf_model.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None:
                    module._buffers[name] = buffer.to(device, copy=True)
        return hf_model

    def _copy_skeleton(self) -> Any:
        return with_new_parameters(self.skeleton, torch.empty_like)


class SeededWeights(WeightSource):
    """Random weights for a model from scratch.

    Each layer, and each module outside the layers, has a seed of its own. So it does not matter which rank makes which.
    """

    def __init__(self, config: Any, seed: int) -> None:
        super().__init__(config, "model.shape", trust_remote_code=False)
        self._seed = seed

    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        hf_model = self._copy_skeleton()
        names_by_module = defaultdict(list)
        for name, _ in hf_model.named_parameters():
            module_name = layer_prefix(name) or name.rpartition(".")[0]
            names_by_module[module_name].append(name)

        for module_name, names in names_by_module.items():
            if wanted is None or any(name in wanted for name in names):
                module = self._initialize(hf_model, module_name)
                for name, parameter in module.named_parameters(module_name):
                    if name in names:  # A tied weight belongs to the first module that has it.
                        yield name, parameter.detach()

    def _initialize(self, hf_model: Any, module_name: str) -> torch.nn.Module:
        """Return a copy of one module, with the weights that its family starts from."""
        module = with_new_parameters(hf_model.get_submodule(module_name), lambda meta: torch.zeros(meta.shape))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {module_name}".encode()))
            module.apply(hf_model._init_weights)
        return module


class StoredWeights(WeightSource):
    """The weights in a model's files. Opening it checks their names and shapes, and reads no values.

    A *key* is a tensor's name in the files, which transformers may rename, or fuse with others of its layer.
    """

    def __init__(
        self, files: ModelFiles, config: Any, optional: Collection[str] = (), auto_class: Any = AutoModelForCausalLM
    ) -> None:
        super().__init__(config, files.label, files.trust_remote_code, auto_class)
        self._files = files
        hf_model = self._copy_skeleton()
        self._first_names = first_parameter_names(hf_model)
        self._conversions = get_model_conversion_mapping(hf_model)
        self._keys_by_layer: dict[str, list[str]] = defaultdict(list)
        self._names_by_layer: dict[str, set[str]] = {}

        files.fetch_weights()
        with self._open_tensors() as tensors:
            for key in tensors:
                self._keys_by_layer[layer_prefix(key)].append(key)
            for layer in self._keys_by_layer:
                self._names_by_layer[layer] = set(self._convert(hf_model, tensors, layer, device="meta"))
        self._check_complete(optional)
        # An export undoes these.
        self.skeleton._weight_conversions = [conversion for conversion in self._conversions if conversion.was_used()]

    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        hf_model = self._copy_skeleton()
        for layer, names in self._names_by_layer.items():
            if wanted is None or any(self._is_needed(name, wanted) for name in names):
                with self._open_tensors() as tensors:  # They are opened afresh, to let go of the pages already read.
                    values = self._convert(hf_model, tensors, layer, device="cpu")
                self._merge_tied(values)
                while values:  # Each is freed as soon as the caller is done with it.
                    yield values.popitem()

    def _is_needed(self, name: str, wanted: Collection[str]) -> bool:
        is_buffer = name not in self._first_names
        return is_buffer or self._first_names[name] in wanted

    def _check_complete(self, optional: Collection[str]) -> None:
        """Check that the files have every tensor but those that are `optional`, or that the family can do without."""
        found = {self._first_names.get(name, name) for names in self._names_by_layer.values() for name in names}
        patterns = [re.escape(name) for name in optional]
        patterns += self.skeleton._keys_to_ignore_on_load_missing or ()
        for name in self.skeleton.state_dict():
            is_found = self._first_names.get(name, name) in found
            if not is_found and not any(re.search(pattern, name) for pattern in patterns):
                raise ConfigError(f"{self._files.label} is not a causal LM: its files lack {name}.")

    def _merge_tied(self, values: dict[str, Tensor]) -> None:
        """Leave each tied weight under its first name alone."""
        for name in list(values):
            first_name = self._first_names.get(name, name)
            if first_name == name:
                continue
            value = values.pop(name)
            if not torch.equal(values.setdefault(first_name, value), value):
                raise ConfigError(
                    f"{self._label} ties {name} to the embedding, and its files hold two that differ. "
                    "Add model.config.tie_word_embeddings=false."
                )

    def _convert(self, hf_model: Any, tensors: dict[str, Any], layer: str, device: str) -> dict[str, Tensor]:
        """Return one layer's tensors as the model has them.

        transformers converts tensors only while it loads them into a model, so they are taken out of it again.
        """
        settings = LoadStateDictConfig(device_map={"": device}, dtype=torch.float32, weight_mapping=self._conversions)
        before = hf_model.state_dict(keep_vars=True)
        layer_tensors = {key: tensors[key] for key in self._keys_by_layer[layer]}
        report, _ = convert_and_load_state_dict_in_model(hf_model, layer_tensors, settings)
        if report.mismatched_keys:
            name, found, expected = min(report.mismatched_keys)
            raise ConfigError(
                f"Cannot load {self._label}: {name} is {list(found)}, and its config says {list(expected)}."
            )
        if report.conversion_errors:
            name = next(iter(report.conversion_errors))
            raise ConfigError(f"Cannot load {self._label}: its files do not add up to {name}.")

        values = {}
        for name, tensor in hf_model.state_dict(keep_vars=True).items():
            if tensor is not before[name]:
                values[name] = tensor.detach()
                module_name, _, attribute = name.rpartition(".")
                setattr(hf_model.get_submodule(module_name), attribute, before[name])
        return values

    @contextlib.contextmanager
    def _open_tensors(self) -> Iterator[dict[str, Any]]:
        """Give the files' tensors by key, unread. Whatever fails within the block is blamed on the files."""
        try:
            tensors = dict(self._files.lazy_tensors()) or self._files.pickled_tensors()
            if not tensors:
                raise FileNotFoundError("there is no model.safetensors or pytorch_model.bin")
            yield tensors
        except ConfigError:
            raise
        except Exception as error:  # Damaged or ill-fitting files surface as many types.
            raise ConfigError(f"Cannot load {self._label} as a causal LM ({brief(error)}).") from error


def first_parameter_names(hf_model: Any) -> dict[str, str]:
    """Map each name of a parameter to the first one that it has. They differ only for tied weights."""
    first_names = {parameter: name for name, parameter in hf_model.named_parameters()}
    return {name: first_names[parameter] for name, parameter in hf_model.named_parameters(remove_duplicate=False)}
