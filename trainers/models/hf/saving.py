"""A trained language model in the forms that other tools load."""

import contextlib
import copy
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from trainers.config.secrets.permissions import restrict
from trainers.models.hf.files import PICKLED
from trainers.models.hf.weight_source import layer_of
from trainers.models.lora import embeddings, merging
from trainers.models.lora.peft_files import write_adapter
from trainers.models.source import ModelSource, eos_ids

SHARD_BYTES = 2**29  # about as much as is held on the host while writing
PROCESSOR_FILES = ["*processor*.json", "*processing*.py", "audio_tokenizer_config.json"]

Weights = Iterable[tuple[str, Tensor]]


def save_language_model(source: ModelSource, hf_model: Any, weights: Weights, folder: Path) -> None:
    """Always in fp32: rounding to bf16 would undo much of what a low learning rate has done."""
    if not source.settings.lora.is_on:
        everything = itertools.chain(_with_frozen(source, hf_model, weights), _saved_buffers(hf_model))
        _save_whole(source, hf_model, everything, folder)
        return
    _save_preprocessing(source, folder)
    adapter = {name: tensor.cpu() for name, tensor in weights}
    base = source.as_base()
    write_adapter(hf_model, adapter, folder, base)
    stops_elsewhere = not source.stop_ids <= eos_ids(source.generation)
    if stops_elsewhere or source.overrides or base.is_pinned:
        _save_base(source, folder)
    if source.settings.lora.merge:
        plain, own = source.unadapted()
        _save_whole(source, plain, merging.merge_into(own, hf_model, adapter), folder / "merged")


def as_in_files(hf_model: Any, fetch: Callable[[Collection[str]], Weights]) -> Iterator[tuple[str, Tensor]]:
    """The weights that `fetch` gives, a layer at a time, named as in the model's files, any adapter merged.

    A tied weight comes under each of its names.
    """
    names = [name for name, _ in hf_model.named_parameters()]
    adapter = dict(fetch([name for name in names if ".lora_" in name or name.endswith(embeddings.ROWS)]))
    base = (
        (name.replace(".base_layer.", "."), tensor) for name, tensor in fetch([n for n in names if n not in adapter])
    )
    for _, layer in itertools.groupby(merging.merge_into(base, hf_model, adapter), lambda item: layer_of(item[0])):
        tensors = dict(layer)
        tensors |= {alias: tensors[name] for alias, name in hf_model.all_tied_weights_keys.items() if name in tensors}
        yield from revert_weight_conversion(hf_model, tensors).items()
    yield from revert_weight_conversion(hf_model, dict(_saved_buffers(hf_model))).items()


def _saved_buffers(hf_model: Any) -> Weights:
    parameters = dict(hf_model.named_parameters(remove_duplicate=False))
    return [(name, tensor) for name, tensor in hf_model.state_dict().items() if name not in parameters]


def _with_frozen(source: ModelSource, hf_model: Any, trained: Weights) -> Weights:
    """What has not been trained, such as a vision tower, comes from the model's files."""
    missing = {name for name, _ in hf_model.named_parameters()}
    for name, tensor in trained:
        missing.discard(name)
        yield name, tensor
    if missing and not getattr(source.config, "quantization_config", None):
        yield from (item for item in source.weight_source.read(missing) if item[0] in missing)


def _save_whole(source: ModelSource, hf_model: Any, weights: Weights, folder: Path) -> None:
    _save_preprocessing(source, folder)
    files = _write_shards(folder, hf_model, weights)
    if len(files) > 1:
        _write_index(folder, files)
    config = copy.deepcopy(hf_model.config)
    config.dtype, config.architectures = torch.float32, [type(hf_model).__name__]
    if hf_model._auto_class:
        custom_object_save(hf_model, folder, config=config)
    _save_configs(source, config, folder)


def _save_base(source: ModelSource, folder: Path) -> None:
    """Put the base beside its adapter, as it was trained on and with the tokens that it now ends with.

    transformers takes both configs from wherever it finds the base's weights, and from an adapter's folder otherwise
    nothing. The weights are in a subfolder, so that no other tool takes them for the trained model.
    """
    assert source.files
    config, inner = source.files.config(source.overrides), folder / "base"
    shards = source.files.shards()
    inner.mkdir()
    # A hard link would get around the rights of the base's own folders. This comes first, or it would chmod the base.
    restrict(inner, shards or source.files.shards(PICKLED))
    if shards and not source.added_tokens:
        files = [_link(shard.resolve(), inner) for shard in shards]
    else:
        files = _write_shards(inner, *source.unadapted())
    _write_index(folder, files)
    if getattr(config, "auto_map", None):
        _copy(source.files.folder, ["*.py"], folder)
    _save_configs(source, config, folder)


def _link(original: Path, folder: Path) -> Path:
    """A hard link outlives the hub's cache, but cannot cross file systems. Some of them have no links at all."""
    # `cp` writes through a link. Since a name stands for one file, a copy of one export over another harms no base.
    link = folder / f"{hashlib.sha256(bytes(original)).hexdigest()[:16]}.safetensors"
    for make in (os.link, os.symlink):
        with contextlib.suppress(OSError):
            make(original, link)
            return link
    return shutil.copyfile(original, link)


def _save_preprocessing(source: ModelSource, folder: Path) -> None:
    source.tokenizer.save_pretrained(folder)
    if source.files:
        _copy(source.files.folder, PROCESSOR_FILES, folder)
        if not source.tokenizer.chat_template:  # A processor would prefer it to the tokenizer's.
            _copy(source.files.folder, ["chat_template.json"], folder)


def _copy(weight_source: Path, patterns: list[str], folder: Path) -> None:
    for pattern in patterns:
        for path in weight_source.glob(pattern):
            shutil.copyfile(path, folder / path.name)


def _save_configs(source: ModelSource, config: Any, folder: Path) -> None:
    generation = copy.deepcopy(source.generation)
    if source.stop_ids != eos_ids(generation):  # it has learned to end with any of them
        generation.eos_token_id = sorted(source.stop_ids)
    # Not save_pretrained: published models carry settings that it refuses.
    generation.to_json_file(folder / "generation_config.json")
    vars(config).pop("transformers_weights", None)  # It names a file of the source.
    config.save_pretrained(folder)


def _shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Cut between layers only, since a family's files may fuse the tensors of one."""
    shard: dict[str, Tensor] = {}
    for _, layer in itertools.groupby(weights, lambda item: layer_of(item[0])):
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= {name: tensor.detach().cpu() for name, tensor in layer}
    yield shard


def _write_shards(folder: Path, hf_model: Any, weights: Weights) -> list[Path]:
    """Write the weights under the names that the model's files have, and return the files."""
    written: list[Path] = []
    for shard in _shards(weights):
        # Copies of those that are views, as experts are once they are apart again.
        tensors = {
            k: t if t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() else t.clone().contiguous()
            for k, t in revert_weight_conversion(hf_model, shard).items()
        }
        written.append(folder / f"shard-{len(written)}")
        save_file(tensors, written[-1], {"format": "pt"})
        del shard, tensors  # before the next is gathered
    names = [f"model-{number:05}-of-{len(written):05}.safetensors" for number in range(1, len(written) + 1)]
    if len(written) == 1:
        names = ["model.safetensors"]
    return [path.rename(folder / name) for path, name in zip(written, names, strict=True)]


def _write_index(folder: Path, files: list[Path]) -> None:
    places: dict[str, str] = {}
    for file in files:
        places |= dict.fromkeys(safe_open(file, "pt").keys(), str(file.relative_to(folder)))
    index = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
