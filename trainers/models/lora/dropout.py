"""Dropout before an adapter, with masks that do not depend on how samples are packed.

A mask is a hash of the update, the layer, the channel, and the tokens up to this one. So samples that begin alike have
the same masks there, and a pack still computes that beginning once.
"""

import contextlib
import contextvars
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainers.data.pack import Pack

_update_key: contextvars.ContextVar[int | None] = contextvars.ContextVar("update_key", default=None)
_token_keys: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("token_keys", default=None)


def attach(matrices: dict[str, torch.nn.Module], rate: float) -> None:
    """Drop this share of the inputs of these layers, which are given by name."""
    for name, matrix in matrices.items():
        layer_key = zlib.crc32(name.encode()) >> 1  # It must fit an int32.
        matrix.register_forward_pre_hook(functools.partial(_drop, layer_key, rate))


@contextlib.contextmanager
def during_update(*key: int) -> Iterator[None]:
    """Within it, passes have the masks that follow from these numbers. Outside, they have none."""
    token = _update_key.set(int(np.random.SeedSequence(key).generate_state(1)[0]))
    try:
        yield
    finally:
        _update_key.reset(token)


@contextlib.contextmanager
def over(pack: Pack, to_rows: Callable[[Pack, np.ndarray], np.ndarray]) -> Iterator[None]:
    """Within it, the pack's forward pass runs. `to_rows` lays a number for each token out as the hidden states are."""
    update_key = _update_key.get()
    keys = None
    if update_key is not None:
        by_token = np.zeros(len(pack.tree.tokens), np.int32)
        for sample, path in zip(pack.samples, pack.tree.paths, strict=True):
            by_token[path] = _hash_prefixes(sample.prefix_keys, update_key)
        keys = torch.from_numpy(to_rows(pack, by_token)).to(pack.device)
    token = _token_keys.set(keys)
    try:
        yield
    finally:
        _token_keys.reset(token)


def _hash_prefixes(prefix_keys: np.ndarray, update_key: int) -> np.ndarray:
    """Return for each token a hash of the update, and of all tokens up to it with their positions."""
    ids = torch.from_numpy(prefix_keys.astype(np.int32))
    position_keys = _hash(torch.arange(len(ids)).int() ^ (update_key >> 1))
    terms = _hash(position_keys + ids)
    return _hash(terms.cumsum(0).int()).numpy()


def _drop(layer_key: int, rate: float, matrix: torch.nn.Module, arguments: tuple[Any, ...]) -> Tensor | None:
    keys = _token_keys.get()
    if keys is None:
        return None
    (inputs,) = arguments
    channels = _hash(torch.arange(inputs.shape[-1], dtype=torch.int32, device=inputs.device) + layer_key)
    hashes = _hash(keys.view(*inputs.shape[:-1], 1) ^ channels)
    threshold = int((rate - 0.5) * 2**32)  # A share of `rate` of all int32 lies below it.
    return inputs.masked_fill(hashes < threshold, 0) / (1 - rate)


def _hash(numbers: Tensor) -> Tensor:
    """Return a hash of each int32 that is uniform over all of them."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x2C1B3C6D)):
        high_bits = (numbers >> shift) & (2 ** (32 - shift) - 1)  # Without the mask, the shift would copy the sign.
        numbers = (numbers ^ high_bits) * factor
    return numbers
