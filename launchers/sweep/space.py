"""The values that a sweep ranges over, as they are known before the sweeper draws any."""

import math
from collections.abc import Iterator, Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from omegaconf import DictConfig

from trainers.config.errors import ConfigError
from trainers.config.loading.compose import typed_overrides

MAX_JOBS = 10_000  # A grid is held in memory, and checked whole before its first job.


def is_search(config: DictConfig) -> bool:
    """Return whether the sweeper optimizes, and so needs each job's score."""
    return "direction" in config.hydra.sweeper.keys()  # noqa: SIM118 (`in` would resolve the value)


def is_grid(config: DictConfig) -> bool:
    """Return whether the sweeper lists every combination of the values."""
    sampler = config.hydra.sweeper.get("sampler") or {}
    return not is_search(config) or "GridSampler" in sampler.get("_target_", "")


def overrides_of(config: DictConfig) -> list[str]:
    """Return all that the sweeper reads: a recipe's `params`, and then the command line."""
    params = config.hydra.sweeper.get("params") or {}
    from_recipe = [f"{key}={value}" for key, value in params.items()]
    return from_recipe + typed_overrides(config.hydra)


def parse(config: DictConfig, loader: ConfigLoader) -> list[Override]:
    """Return the last override of each key. As for the sweeper, `~key` and `+key` are other keys."""
    parsed = OverridesParser.create(loader).parse_overrides(overrides_of(config))
    return list({override.get_key_element(): override for override in parsed}.values())


def refuse_too_many(overrides: Sequence[Override], is_grid: bool) -> None:
    """Raise ConfigError if the sweeper would list too many jobs. A search lists only the ranges that it shuffles."""
    swept = [override for override in overrides if override.is_sweep_override()]
    if not is_grid:
        swept = [override for override in swept if _is_shuffled_range(override)]
    sizes = {override.key_or_group: _size(override) for override in swept}
    largest = max(sizes.values(), default=0)
    count = max(largest, math.prod(sizes.values())) if is_grid else largest
    if count > MAX_JOBS:
        factors = " x ".join(f"{size:,.0f} of {key}" for key, size in sizes.items())
        raise ConfigError(
            f"The sweep has {factors}, and the limit is {MAX_JOBS:,} jobs. "
            "Sweep fewer values, or draw some of them with hydra/sweeper=optuna."
        )


def first_job(overrides: Sequence[Override]) -> list[str] | None:
    """Return the overrides of a grid's first job, or None if a key has no values to list."""
    words = []
    for override in overrides:
        if not override.is_sweep_override():
            words.append(str(override.input_line))
        elif override.is_discrete_sweep() and _size(override):
            words.append(f"{override.get_key_element()}={next(override.sweep_string_iterator())}")
        else:
            return None
    return words


def extremes(overrides: Sequence[Override]) -> Iterator[str]:
    """Yield an override for each choice of each swept key, and for both ends of each range."""
    for override in overrides:
        value = override.value()
        ends: Sequence[object] = []
        if isinstance(value, RangeSweep):
            ends = [value.start, value.stop]
        elif isinstance(value, IntervalSweep):
            ends = [value.start, value.end]
        elif override.is_sweep_override():
            ends = list(override.sweep_string_iterator())
        yield from (f"{override.get_key_element()}={end}" for end in ends)


def _is_shuffled_range(override: Override) -> bool:
    value = override.value()
    return isinstance(value, RangeSweep) and value.shuffle


def _size(override: Override) -> float:
    """Return how many values an override sweeps over, without listing a range."""
    value = override.value()
    if isinstance(value, RangeSweep):
        steps = (value.stop - value.start) / value.step if value.step else 0  # type: ignore[operator]
        return math.ceil(max(steps, 0)) if math.isfinite(steps) else math.inf
    if isinstance(value, IntervalSweep):  # Only a grid of Optuna's takes one, and only of integers.
        return value.end - value.start  # type: ignore[operator]
    return len(list(override.sweep_string_iterator()))
