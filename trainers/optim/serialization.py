"""Any optimizer's state as named tensors, which safetensors can store without pickling.

The tensors in the state are stored as they are. Everything around them becomes JSON, whose bytes are one more tensor.
"""

import json
from collections import deque
from typing import Any

import torch
from torch import Tensor

STRUCTURE = "state_json"


def to_tensors(state: Any) -> dict[str, Tensor]:
    """Return the tensors that store `state`. Raise TypeError if it holds anything but plain values and tensors."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            key = f"state_{len(tensors)}"
            tensors[key] = value.detach().clone()  # safetensors refuses tensors that share memory.
            # torch's optimizers keep their counts of steps on the host, so that reading one waits for no device.
            return {"tensor": key, "stays_on_host": value.ndim == 0 and value.is_cpu}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, deque):
            return {"deque": [encode(item) for item in value], "maxlen": value.maxlen}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        raise TypeError(f"its state holds a {type(value).__name__}, and only tensors and plain values can be stored")

    text = json.dumps(encode(state))
    tensors[STRUCTURE] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def from_tensors(tensors: dict[str, Tensor], device: torch.device) -> Any:
    """Return the state that `to_tensors` was given, with its tensors on `device`."""

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": key, "stays_on_host": stays_on_host}:
                return tensors[key].to("cpu" if stays_on_host else device, copy=True)
            case list():
                return [decode(item) for item in node]
            case {"tuple": items}:
                return tuple(decode(items))
            case {"deque": items, "maxlen": maxlen}:
                return deque(decode(items), maxlen)
            case {"dict": pairs}:
                return dict(decode(pairs))
        return node

    return decode(json.loads(bytes(tensors[STRUCTURE].tolist())))
