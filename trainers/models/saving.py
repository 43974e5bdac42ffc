"""A trained language model in the forms that other tools load."""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from trainers.models import lora, merging
from trainers.models.origin import layer_of
from trainers.models.source import ModelSource

SHARD_BYTES = 2**29  # about as much as is held on the host while writing

Weights = Iterable[tuple[str, Tensor]]


def save_language_model(source: ModelSource, stock: Any, weights: Weights, folder: Path) -> None:
    """Always in fp32: rounding to bf16 would undo much of what a low learning rate has done."""
    if not source.settings.lora.is_on:
        _save_whole(source, stock, itertools.chain(weights, _saved_buffers(stock)), folder)
        return
    source.tokenizer.save_pretrained(folder)
    local, adapter = Path(source.settings.path).expanduser(), {name: tensor.cpu() for name, tensor in weights}
    base = str(local.absolute()) if local.is_dir() else source.settings.path
    lora.save(stock, adapter, folder, base, source.fingerprint())
    if source.settings.lora.merge:
        plain, own = _unadapted(source)  # the source's own weights: those in memory may be rounded or quantized
        _save_whole(source, plain, merging.merge_into(own, stock, adapter), folder / "merged")


def as_in_files(stock: Any, fetch: Callable[[Collection[str]], Weights]) -> Iterator[tuple[str, Tensor]]:
    """The weights that `fetch` gives, a layer at a time, named as in the model's files, any adapter merged.

    A tied weight comes under each of its names.
    """
    names = [name for name, _ in stock.named_parameters()]
    adapter = dict(fetch([name for name in names if ".lora_" in name]))
    base = (
        (name.replace(".base_layer.", "."), tensor) for name, tensor in fetch([n for n in names if n not in adapter])
    )
    for _, layer in itertools.groupby(merging.merge_into(base, stock, adapter), lambda item: layer_of(item[0])):
        tensors = dict(layer)
        tensors |= {alias: tensors[name] for alias, name in stock.all_tied_weights_keys.items() if name in tensors}
        yield from revert_weight_conversion(stock, tensors).items()
    yield from revert_weight_conversion(stock, dict(_saved_buffers(stock))).items()


def _saved_buffers(stock: Any) -> Weights:
    parameters = dict(stock.named_parameters(remove_duplicate=False))
    return [(name, tensor) for name, tensor in stock.state_dict().items() if name not in parameters]


def _unadapted(source: ModelSource) -> tuple[Any, Weights]:
    if source.files and getattr(source.config, "quantization_config", None):
        config = source.files.config(source.settings.config)
        plain = source.files.weights(AutoModelForCausalLM, "a causal LM", config=config, dtype=torch.float32)
        return plain, plain.state_dict().items()
    return source.origin.skeleton, source.origin.read()


def _save_whole(source: ModelSource, stock: Any, weights: Weights, folder: Path) -> None:
    source.tokenizer.save_pretrained(folder)
    _write_shards(folder, (revert_weight_conversion(stock, shard) for shard in _shards(weights)))
    generation = copy.deepcopy(source.generation)
    if len(source.stop_ids) > 1:  # it has learned to end with any of them
        generation.eos_token_id = sorted(source.stop_ids)
    # Not save_pretrained: published models carry settings that it refuses.
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(stock.config)
    config.dtype, config.architectures = torch.float32, [type(stock).__name__]
    if stock._auto_class:
        custom_object_save(stock, folder, config=config)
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


def _write_shards(folder: Path, shards: Iterable[Mapping[str, Tensor]]) -> None:
    names: list[list[str]] = []
    size = 0
    for shard in shards:
        # Copies of those that are views, as experts are once they are apart again.
        tensors = {
            k: t if t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() else t.clone().contiguous()
            for k, t in shard.items()
        }
        save_file(tensors, folder / f"shard-{len(names)}", {"format": "pt"})
        names.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        del shard, tensors  # before the next is gathered
    files = [f"model-{number:05}-of-{len(names):05}.safetensors" for number in range(1, len(names) + 1)]
    for index, file in enumerate(files):
        (folder / f"shard-{index}").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {name: file for file, held in zip(files, names, strict=True) for name in held}
        index_file = folder / "model.safetensors.index.json"
        index_file.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))
