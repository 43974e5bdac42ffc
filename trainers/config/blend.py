"""`data.train` and `data.eval` as lists of sources, in Megatron's way."""

import math
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig

FROM_SPLIT = "split"  # as `data.eval`: the second share of `data.split`


def weighted_prefixes(data: DataConfig, split: str) -> list[tuple[float | None, str]]:
    return [(weight, _prefix(name)) for weight, name in weighted_names(data, split)]


def weighted_names(data: DataConfig, split: str) -> list[tuple[float | None, str]]:
    """From a name, `[weight,name,...]`, or a list of names, which then have no weights and go by their size."""
    if not (value := getattr(data, split)) or value == FROM_SPLIT:
        return []
    items = value if isinstance(value, list) else [value]
    numbers = [_number(item) for item in items]
    if all(number is None for number in numbers) or len(items) == 1:
        return [(None, str(item)) for item in items]
    if len(items) % 2 or not all(number and 0 < number < math.inf for number in numbers[::2]):
        raise ConfigError(f"data.{split}={value} must be a name, or [weight,name,...] with weights above 0.")
    return [(weight, str(item)) for weight, item in zip(numbers[::2], items[1::2], strict=True)]


def _number(item: object) -> float | None:
    try:
        return float(str(item))
    except ValueError:
        return None


def _prefix(item: object) -> str:
    """People also give one of the two files."""
    name = str(Path(str(item)).expanduser())
    return name[:-4] if name.endswith((".bin", ".idx")) and not Path(f"{name}.idx").exists() else name
