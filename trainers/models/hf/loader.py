"""Makes stock transformers models of one config, from files or from a seed."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from trainers.models.hf.files import ModelFiles
from trainers.models.hf.resizing import ResizedWeights, resize_embeddings
from trainers.models.hf.weight_source import SeededWeights, StoredWeights, WeightSource
from trainers.models.lora import nf4
from trainers.models.vision.families import FAMILIES


@dataclass
class ModelLoader:
    """Reads no weights until a model is asked for."""

    files: ModelFiles | None  # Without them, the weights come from `seed`.
    config: Any
    device: torch.device
    _: KW_ONLY
    seed: int = 0
    to_nf4: bool = False
    stored_config: Any = None  # the one that the files fit, if `config` has a larger vocabulary
    optional: Collection[str] = ()  # the weights that the files may lack
    keeps_towers: bool = True  # Otherwise a family that has a class for its text alone is built as that.

    def __post_init__(self) -> None:
        self.stored_config = self.stored_config or self.config
        stored_vocabulary = self.stored_config.get_text_config().vocab_size
        self._added_tokens = range(stored_vocabulary, self.config.get_text_config().vocab_size)

    @property
    def has_quantized_files(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def is_quantized(self) -> bool:
        return self.to_nf4 or self.has_quantized_files

    @functools.cached_property
    def weight_source(self) -> WeightSource:
        """The model's weights in fp32, a layer at a time. It cannot read quantized files."""
        if not self.files:
            return SeededWeights(self.config, self.seed)
        stored = StoredWeights(self.files, self.stored_config, self.optional, self._auto_class)
        if self._added_tokens:
            return ResizedWeights(stored, self.config, self.files)
        return stored

    def build(self) -> Any:
        """Return a model on the device. Its parameters are placeholders for those of `weight_source`.

        A quantized model is loaded whole instead, since only transformers' quantizers know its tensors.
        """
        if not self.is_quantized:
            return self.weight_source.build_empty(self.device)
        if self.to_nf4:
            hf_model = nf4.load(self._from_pretrained, self.device)
        else:
            hf_model = self._from_pretrained().to(self.device)
        resize_embeddings(hf_model, self._added_tokens)
        return hf_model

    def read_original(self) -> tuple[Any, Iterable[tuple[str, Tensor]]]:
        """Return a stock model, and its weights as the files have them. Those in memory may be rounded or quantized."""
        if not (self.files and self.has_quantized_files):
            return self.weight_source.skeleton, self.weight_source.read()
        with torch.random.fork_rng(devices=[]):  # Resizing draws random rows, and training may go on after an export.
            hf_model = self._from_pretrained()
            resize_embeddings(hf_model, self._added_tokens)
        return hf_model, hf_model.state_dict().items()

    @property
    def _auto_class(self) -> Any:
        has_text_class = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        is_wanted_whole = not has_text_class or (self.keeps_towers and self.config.model_type in FAMILIES)
        has_image_class = type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if is_wanted_whole and has_image_class and not self.config.is_encoder_decoder:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM

    def _from_pretrained(self, **options: Any) -> Any:
        assert self.files
        options |= {"config": self.stored_config, "dtype": torch.float32}
        return self.files.load_model(self._auto_class, "a causal LM", self.optional, **options)
