"""`data.train` and `data.eval` as blends of sources, written in Megatron's way."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from trainers.config.errors import ConfigError

if TYPE_CHECKING:
    from trainers.config.schema import DataConfig

FROM_SPLIT = "split"  # As the value of `data.eval`, it stands for the second share of `data.split`.

Blend = list[tuple[float | None, str]]  # Each source has its weight, or None if sources count by their sizes.


def weighted_names(data: "DataConfig", split: str) -> Blend:
    """Return the sources of the split `train` or `eval`, which is a name, a list of names, or `[weight,name,...]`."""
    value = getattr(data, split)
    if not value or value == FROM_SPLIT:
        return []
    items = value if isinstance(value, list) else [value]
    numbers = [_as_number(item) for item in items]
    if len(items) == 1 or all(number is None for number in numbers):
        return [(None, str(item)) for item in items]
    weights = numbers[::2]
    names = [str(item) for item in items[1::2]]
    if len(weights) != len(names) or not all(weight and 0 < weight < math.inf for weight in weights):
        raise ConfigError(f"{data.key_of(split)}={value} must be a name, or [weight,name,...] with weights above 0.")
    return list(zip(weights, names, strict=True))


def weighted_prefixes(data: "DataConfig", split: str) -> Blend:
    """Return the same for a Megatron corpus, each source as the prefix of its .bin and .idx."""
    return [(weight, _prefix(name)) for weight, name in weighted_names(data, split)]


def _as_number(item: object) -> float | None:
    try:
        return float(str(item))
    except ValueError:
        return None


def _prefix(name: str) -> str:
    """Return the prefix, although people also name one of the two files."""
    path = str(Path(name).expanduser())
    names_a_file = path.endswith((".bin", ".idx")) and not Path(f"{path}.idx").exists()
    return path.rpartition(".")[0] if names_a_file else path
