"""Writes a reward model as a stock sequence classifier that gives our score, alone and in a padded batch.

That class reads the last token that is not its pad. So the export gets a pad token with which no text ends.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trainers.config.errors import ConfigError
from trainers.models.critic import VALUE_HEAD
from trainers.models.hf import saving
from trainers.models.hf.weight_files import Weights, write_weights
from trainers.models.lora import merging
from trainers.models.source import ModelSource

SCORE_WEIGHT = "score.weight"
NEW_PAD_TOKEN = "<|reward_pad|>"


class ClassifierExport:
    """It is made before training, so that a family without such a class is refused at the start."""

    def __init__(self, source: ModelSource, rows_end_with_pad: bool) -> None:
        if source.loader.has_quantized_files:
            raise ConfigError(
                f"The files of model.path={source.settings.path} are quantized, so no whole reward model could be "
                "exported. Give the original model, with model.quantize=nf4 to train it in four bits."
            )
        self._source = source
        self._tokenizer = copy.deepcopy(source.tokenizer)
        self._tokenizer.padding_side = "right"  # Padding on the left would move a text's positions.
        if rows_end_with_pad or self._tokenizer.pad_token_id is None:
            self._tokenizer.add_special_tokens({"pad_token": NEW_PAD_TOKEN})
        self._vocabulary = max(source.vocabulary, self._tokenizer.pad_token_id + 1)
        self._classifier = self._build_skeleton()

    def save(self, hf_model: Any, trained: Weights, folder: Path) -> None:
        """Write the whole classifier in fp32, with any adapter merged. `hf_model` gives only the structure."""
        source = self._source
        if source.settings.lora.is_on:
            adapter_weights = {name: tensor.cpu() for name, tensor in trained}
            hf_base, base_weights = source.loader.read_original()
            body = merging.merge_into(base_weights, hf_model, adapter_weights)
            weights: Weights = _with_head(body, adapter_weights)
        else:
            hf_base = hf_model
            weights = saving.complete_weights(source, hf_model, trained)
        self._tokenizer.save_pretrained(folder)
        write_weights(folder, hf_base, self._as_in_classifier(weights))
        saving.write_config(folder, self._classifier)

    def _as_in_classifier(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        wanted = self._classifier.state_dict(keep_vars=True)
        embedding = self._classifier.get_input_embeddings().weight
        for name, tensor in weights:
            if name == f"{VALUE_HEAD}.weight":
                yield SCORE_WEIGHT, tensor
            elif wanted.get(name) is embedding:  # A new pad token gets a row of zeros.
                yield name, F.pad(tensor, (0, 0, 0, self._vocabulary - len(tensor)))
            elif name in wanted:  # The language model's head is not.
                yield name, tensor

    def _build_skeleton(self) -> Any:
        """Return the stock classifier without weights, if it is the language model's body under one linear head."""
        config = copy.deepcopy(self._source.config)
        config.num_labels = 1
        config.pad_token_id = self._tokenizer.pad_token_id
        config.get_text_config().update({"pad_token_id": config.pad_token_id, "vocab_size": self._vocabulary})
        options = {"dtype": torch.float32, "trust_remote_code": self._source.settings.trust_remote_code}
        refusal = ConfigError(
            f"transformers has no classifier for a {config.model_type} that scores its last token, so nothing could "
            "load the reward model. Choose a model of another family."
        )
        with init_empty_weights(include_buffers=False):
            language_model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
            try:
                classifier = AutoModelForSequenceClassification.from_config(config, **options)
            except ValueError:
                raise refusal from None
        if classifier.state_dict().keys() - language_model.state_dict().keys() != {SCORE_WEIGHT}:
            raise refusal
        return classifier


def _with_head(body: Weights, trained: dict[str, Tensor]) -> Weights:
    yield from body
    name = f"{VALUE_HEAD}.weight"
    yield name, trained[name]
