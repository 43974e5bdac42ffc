"""Writes a model's weights as its family's files have them, holding about one shard at a time."""

import copy
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainers.models.hf.weight_source import layer_prefix

SHARD_BYTES = 2**29  # about as much as is held on the host while writing

Weights = Iterable[tuple[str, Tensor]]


def write_weights(folder: Path, hf_model: Any, weights: Weights) -> None:
    """Write the safetensors of a whole model, with an index if there are several."""
    shards = write_shards(folder, hf_model, weights)
    if len(shards) > 1:
        write_index(folder, shards)


def write_shards(folder: Path, hf_model: Any, weights: Weights) -> list[Path]:
    """Write the weights under the names that the model's files have, and return the files."""
    written: list[Path] = []
    for shard in _split_into_shards(weights):
        tensors = {key: _with_own_storage(tensor) for key, tensor in as_stored(hf_model, shard).items()}
        path = folder / f"shard-{len(written)}"  # Its final name needs the count.
        save_file(tensors, path, metadata={"format": "pt"})
        written.append(path)
        del shard, tensors  # before the next is gathered

    if len(written) == 1:
        return [written[0].rename(folder / "model.safetensors")]
    return [
        path.rename(folder / f"model-{number:05}-of-{len(written):05}.safetensors")
        for number, path in enumerate(written, start=1)
    ]


def write_index(folder: Path, shards: list[Path]) -> None:
    """Write the index that says which of the shards, in or below the folder, holds each tensor."""
    weight_map: dict[str, str] = {}
    for shard in shards:
        keys = safe_open(shard, "pt").keys()
        weight_map |= dict.fromkeys(keys, str(shard.relative_to(folder)))
    total_size = sum(shard.stat().st_size for shard in shards)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def as_stored(hf_model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under the names and in the layout that the family's files have."""
    structure = copy.copy(hf_model)
    # Some conversions look at a parameter's shape, and under a sharding engine the model's own are empty.
    structure.get_parameter = tensors.__getitem__
    return revert_weight_conversion(structure, tensors)


def by_layer(weights: Weights) -> Iterator[Weights]:
    """Yield each run of weights that belong to one layer. A family's files may fuse those."""
    for _, layer in itertools.groupby(weights, key=lambda item: layer_prefix(item[0])):
        yield layer


def _split_into_shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for layer in by_layer(weights):
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= {name: tensor.detach().cpu() for name, tensor in layer}
    yield shard


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Copy a tensor that is a view, as fused experts are once they are apart again."""
    if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.clone().contiguous()
