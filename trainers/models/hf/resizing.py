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
                added_count = shapes[name][0] - len(value)
                added_rows = _mean_row(value).expand(added_count, *value.shape[1:])
                value = torch.cat([value, added_rows])
            yield name, value


def resize_embeddings(hf_model: Any, added_tokens: range) -> None:
    """Add rows for these tokens to a model that is loaded already."""
    if not added_tokens:
        return
    hf_model.resize_token_embeddings(added_tokens.stop, mean_resizing=False)
    for parameter in embeddings.named_parameters(hf_model).values():
        old_rows = parameter.data[: added_tokens.start]
        parameter.data[added_tokens.start :] = _mean_row(old_rows.cpu())


def _mean_row(rows: Tensor) -> Tensor:
    # NumPy sums in one order, however many threads a rank has.
    return torch.as_tensor(rows.numpy().mean(0, dtype="float64")).to(rows.dtype)
