"""Writes a trained language model in the forms that other tools load.

Nothing here changes the model, its config or its tokenizer, so training can go on after an export.
"""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from trainers.config.secrets.permissions import restrict
from trainers.models.causal_lm import name_without_adapter
from trainers.models.hf.files import PICKLED_WEIGHTS
from trainers.models.hf.tokenizer import eos_ids
from trainers.models.hf.weight_files import Weights, as_stored, by_layer, write_index, write_shards, write_weights
from trainers.models.lora import embeddings, merging
from trainers.models.lora.peft_files import write_adapter
from trainers.models.source import ModelSource

PROCESSOR_FILES = ["*processor*.json", "*processing*.py", "audio_tokenizer_config.json"]


def save_language_model(source: ModelSource, hf_model: Any, weights: Weights, folder: Path) -> None:
    """Write a whole model or an adapter. `weights` are the trained ones, and `hf_model` gives only the structure.

    They stay in fp32, since rounding to bf16 would undo much of what a low learning rate has done.
    """
    if not source.settings.lora.is_on:
        _save_whole(source, hf_model, complete_weights(source, hf_model, weights), folder)
        return

    _save_preprocessing(source, folder)
    adapter_weights = {name: tensor.cpu() for name, tensor in weights}
    base = source.base_record()
    write_adapter(hf_model, adapter_weights, folder, base)
    has_new_stop_ids = not source.stop_ids <= eos_ids(source.generation_config)
    if has_new_stop_ids or source.overrides or base.is_pinned:
        _save_base(source, folder)
    if source.settings.lora.merge:
        merged_model, merged_weights = _merged_model(source, hf_model, adapter_weights)
        _save_whole(source, merged_model, merged_weights, folder / "merged")


def _merged_model(source: ModelSource, hf_model: Any, adapter_weights: Mapping[str, Tensor]) -> tuple[Any, Weights]:
    """Return the whole base, with any towers that `hf_model` was built without, and its weights with the adapter's."""
    base_model, base_weights = dataclasses.replace(source.loader, keeps_towers=True).read_original()
    if type(base_model) is type(hf_model):
        return base_model, merging.merge_into(base_weights, hf_model, adapter_weights)
    whole_names = {_name_without_towers(name): name for name in base_model.state_dict()}
    renamed = ((_name_without_towers(name), weight) for name, weight in base_weights)
    merged = merging.merge_into(renamed, hf_model, adapter_weights)
    return base_model, ((whole_names[name], weight) for name, weight in merged)


def _name_without_towers(name: str) -> str:
    """Return what a multimodal model's weight is called in the family's class for text alone."""
    return name.replace(".language_model.", ".", 1)


def as_in_files(hf_model: Any, fetch: Callable[[Collection[str]], Weights]) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights that `fetch` gives, a layer at a time, named as in the model's files, with any adapter merged.

    A tied weight comes under each of its names.
    """
    names = [name for name, _ in hf_model.named_parameters()]
    adapter_names = [name for name in names if ".lora_" in name or name.endswith(embeddings.TOKEN_ROWS)]
    adapter_weights = dict(fetch(adapter_names))
    base_names = [name for name in names if name not in adapter_weights]
    base_weights = ((name_without_adapter(name), tensor) for name, tensor in fetch(base_names))
    for layer in by_layer(merging.merge_into(base_weights, hf_model, adapter_weights)):
        tensors = dict(layer)
        aliases = {alias: tensors[name] for alias, name in hf_model.all_tied_weights_keys.items() if name in tensors}
        yield from as_stored(hf_model, tensors | aliases).items()
    yield from as_stored(hf_model, dict(_persistent_buffers(hf_model))).items()


def complete_weights(source: ModelSource, hf_model: Any, trained: Weights) -> Weights:
    """Return all that the files of a model without an adapter hold."""
    return itertools.chain(_with_frozen_weights(source, hf_model, trained), _persistent_buffers(hf_model))


def write_config(folder: Path, hf_model: Any) -> None:
    """Write the config of a model whose weights are in fp32, and any code of its own."""
    config = copy.deepcopy(hf_model.config)
    config.dtype = torch.float32
    config.architectures = [type(hf_model).__name__]
    if hf_model._auto_class:
        custom_object_save(hf_model, folder, config=config)
    _save_config(config, folder)


def _persistent_buffers(hf_model: Any) -> Weights:
    parameters = dict(hf_model.named_parameters(remove_duplicate=False))
    return [(name, tensor) for name, tensor in hf_model.state_dict().items() if name not in parameters]


def _with_frozen_weights(source: ModelSource, hf_model: Any, trained: Weights) -> Weights:
    """Yield the trained weights, and then the others, such as a vision tower's, from the model's files."""
    missing = {name for name, _ in hf_model.named_parameters()}
    for name, tensor in trained:
        missing.discard(name)
        yield name, tensor
    if missing and not source.loader.has_quantized_files:
        for name, tensor in source.loader.weight_source.read(missing):
            if name in missing:
                yield name, tensor


def _save_whole(source: ModelSource, hf_model: Any, weights: Weights, folder: Path) -> None:
    """Write a folder that `from_pretrained` loads by itself."""
    _save_preprocessing(source, folder)
    write_weights(folder, hf_model, weights)
    write_config(folder, hf_model)
    _save_generation_config(source, folder)


def _save_base(source: ModelSource, folder: Path) -> None:
    """Put the base beside its adapter, as it was trained on and with the tokens that it now ends with.

    transformers takes both configs from wherever it finds the base's weights, and from an adapter's folder otherwise
    nothing. The weights are in a subfolder, so that no other tool takes them for the trained model.
    """
    assert source.files
    config = source.files.config(source.overrides)
    original_shards = source.files.shards()
    base_folder = folder / "base"
    base_folder.mkdir()
    # A hard link would get around the rights of the base's own folders. This comes first, or it would chmod the base.
    restrict(base_folder, original_shards or source.files.shards(PICKLED_WEIGHTS))
    if original_shards and not source.added_tokens:
        shards = [_link(shard.resolve(), base_folder) for shard in original_shards]
    else:
        base_model, base_weights = source.loader.read_original()
        shards = write_shards(base_folder, base_model, base_weights)
    write_index(folder, shards)
    if getattr(config, "auto_map", None):
        _copy_files(source.files.folder, ["*.py"], folder)
    _save_config(config, folder)
    _save_generation_config(source, folder)


def _link(original: Path, folder: Path) -> Path:
    """Link a shard into the folder, or copy it on a file system that has no links.

    A hard link is tried first, since it outlives the hub's cache. It cannot cross file systems.
    """
    # `cp` writes through a link. Since a name stands for one file, a copy of one export over another harms no base.
    link = folder / f"{hashlib.sha256(bytes(original)).hexdigest()[:16]}.safetensors"
    for make_link in (os.link, os.symlink):
        with contextlib.suppress(OSError):
            make_link(original, link)
            return link
    return shutil.copyfile(original, link)


def _save_preprocessing(source: ModelSource, folder: Path) -> None:
    """Write the tokenizer, and copy the files of any processor."""
    source.tokenizer.save_pretrained(folder)
    if source.files:
        _copy_files(source.files.folder, PROCESSOR_FILES, folder)
        if source.image_processor:
            source.image_processor.save_overrides(folder)
        if not source.tokenizer.chat_template:  # A processor would prefer this file to the tokenizer's template.
            _copy_files(source.files.folder, ["chat_template.json"], folder)


def _copy_files(from_folder: Path, patterns: list[str], to_folder: Path) -> None:
    for pattern in patterns:
        for path in from_folder.glob(pattern):
            shutil.copyfile(path, to_folder / path.name)


def _save_generation_config(source: ModelSource, folder: Path) -> None:
    generation_config = copy.deepcopy(source.generation_config)
    if source.stop_ids != eos_ids(generation_config):  # The model has learned to end with any of them.
        generation_config.eos_token_id = sorted(source.stop_ids)
    # Published models carry settings that `save_pretrained` would refuse.
    generation_config.to_json_file(folder / "generation_config.json")


def _save_config(config: Any, folder: Path) -> None:
    """Write a config, which must be a copy."""
    vars(config).pop("transformers_weights", None)  # It names a file of the source.
    config.save_pretrained(folder)
