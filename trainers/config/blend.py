"""data=megatron's way to name its sources."""

import math
from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig

FROM_SPLIT = "split"  # as `data.eval`: the second share of `data.split`


def weighted_prefixes(data: DataConfig, split: str) -> list[tuple[float | None, str]]:
    """From a prefix, `[weight,prefix,...]`, or a list of prefixes, which then have no weights and go by their size."""
    value = getattr(data, split)
    items = value if isinstance(value, list) else [value]
    numbers = [_number(item) for item in items]
    if all(number is None for number in numbers) or len(items) == 1:
        return [(None, _prefix(item)) for item in items]
    if len(items) % 2 or not all(number and 0 < number < math.inf for number in numbers[::2]):
        raise ConfigError(f"data.{split}={value} must be a prefix, or [weight,prefix,...] with weights above 0.")
    return [(weight, _prefix(item)) for weight, item in zip(numbers[::2], items[1::2], strict=True)]


def _number(item: object) -> float | None:
    try:
        return float(str(item))
    except ValueError:
        return None


def _prefix(item: object) -> str:
    """People also give one of the two files."""
    name = str(Path(str(item)).expanduser())
    return name[:-4] if name.endswith((".bin", ".idx")) and not Path(f"{name}.idx").exists() else name
