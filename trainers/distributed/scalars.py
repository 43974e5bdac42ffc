"""Named numbers as they travel between ranks: a line of JSON with the names, and then the values in float64."""

import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np

Combine = Callable[[float, float], float]


def encode(values: Mapping[str, float]) -> bytes:
    names = json.dumps(list(values)).encode()
    return names + b"\n" + np.array([float(value) for value in values.values()], "<f8").tobytes()


def decode(message: bytes) -> dict[str, float]:
    names, _, values = message.partition(b"\n")
    return dict(zip(json.loads(names), np.frombuffer(values, "<f8").tolist(), strict=True))


def merge(combine: Combine, messages: Sequence[bytes]) -> bytes:
    """Return the message that has each name once, with its values combined."""
    merged: dict[str, float] = {}
    for message in messages:
        for name, value in decode(message).items():
            merged[name] = combine(merged[name], value) if name in merged else value
    return encode(merged)
