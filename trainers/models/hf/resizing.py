"""model.resize_embeddings: each new token starts as the mean of the others, which is the same on every rank."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from trainers.models.hf.files import ModelFiles
from trainers.models.hf.weight_source import WeightSource
from trainers.models.lora import embeddings


class ResizedWeights(WeightSource):
    """The weights of `stored`, for a config with a larger vocabulary."""

    def __init__(self, stored: WeightSource, config: Any, files: ModelFiles) -> None:
        super().__init__(config, files.label, files.trust_remote_code)
        self._stored = stored
        self.skeleton._weight_conversions = stored.skeleton._weight_conversions

    def read(self, wanted: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        shapes = {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}
        for name, value in self._stored.read(wanted):
            if value.shape != shapes[name]:
                added = _mean_row(value).expand(shapes[name][0] - len(value), *value.shape[1:])
                value = torch.cat([value, added])
            yield name, value


def resize(hf_model: Any, added: range) -> None:
    """For a model that is loaded already."""
    if not added:
        return
    hf_model.resize_token_embeddings(added.stop, mean_resizing=False)
    for table in embeddings.parameters_of(hf_model).values():
        table.data[added.start :] = _mean_row(table.data[: added.start].cpu())


def _mean_row(table: Tensor) -> Tensor:
    """NumPy sums in one order, however many threads a rank has."""
    return torch.as_tensor(table.numpy().mean(0, dtype="float64")).to(table.dtype)
