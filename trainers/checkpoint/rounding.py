"""Rounds the weights of a model that has just been written, a tensor at a time."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainers.config.errors import ConfigError
from trainers.models.hf import state_dict
from trainers.models.hf.state_dict import TensorSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_INDEX = "model.safetensors.index.json"


def kept_in_fp32(hf_model: Any, dtype: torch.dtype) -> list[str]:
    """Return parts of the names that transformers keeps in fp32 when it loads such a model in this type."""
    parts = list(getattr(hf_model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        parts += getattr(hf_model, "_keep_in_fp32_modules", None) or ()
    return parts


def round_model(folder: Path, dtype: torch.dtype, kept: Collection[str]) -> None:
    """Round the folder's own weights to the nearest, but for those that have one of `kept` in their names.

    An adapter's base/ is the user's model, and stays as it is with the config that describes it.
    """
    paths = sorted(folder.glob("*.safetensors"))
    for path in paths:
        _round_file(path, dtype, kept)
    if (folder / "base").exists():
        return
    if (folder / _INDEX).exists():
        index = json.loads((folder / _INDEX).read_bytes())
        index["metadata"]["total_size"] = sum(path.stat().st_size for path in paths)
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    if (folder / "config.json").exists():
        config = json.loads((folder / "config.json").read_bytes())
        _set_dtype(config, str(dtype).removeprefix("torch."))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _round_file(path: Path, dtype: torch.dtype, kept: Collection[str]) -> None:
    file = safe_open(path, "pt")
    specs = {}
    for key in file.keys():  # noqa: SIM118
        mapped = file.get_tensor(key)  # None of it is read yet.
        is_rounded = mapped.is_floating_point() and not any(part in key for part in kept)
        specs[key] = TensorSpec(mapped.shape, dtype if is_rounded else mapped.dtype)

    def rounded() -> Iterator[tuple[str, Tensor]]:
        for key, spec in specs.items():
            original = safe_open(path, "pt").get_tensor(key)  # It is opened afresh, to let go of the pages read.
            tensor = original.to(spec.dtype)
            if spec.dtype == torch.float16 and (tensor.isinf() & original.isfinite()).any():
                raise ConfigError(f"{key} has values beyond the range of fp16. Export with dtype=bf16.")
            yield key, tensor

    partial = path.with_suffix(".partial")
    state_dict.write(partial, specs, rounded(), file.metadata())
    partial.replace(path)


def _set_dtype(config: dict[str, Any], name: str) -> None:
    """Set it in the configs of a model's parts too, which may each state their own."""
    if "dtype" in config:
        config["dtype"] = name
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict):
            _set_dtype(part, name)
