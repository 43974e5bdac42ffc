"""An ordered `map` that runs ahead in worker processes."""

import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from trainers.config.errors import ConfigError
from trainers.run.signals import die_with_parent

T = TypeVar("T")
R = TypeVar("R")


def map_in_workers(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map`, run ahead in that many processes. A mistake in the data arrives without a worker's traceback."""
    context = "fork" if workers else None  # the user's objects need not be picklable
    options = {"num_workers": workers, "multiprocessing_context": context, "worker_init_fn": _follow_the_rank}
    own = torch.Generator()  # or it would draw from torch's, on those ranks that load
    loader: Any = DataLoader(_Calls(function), None, sampler=items, collate_fn=_same, generator=own, **options)  # type: ignore[arg-type]
    for result in loader:
        if isinstance(result, ConfigError):
            raise result
        yield result


class _Calls(Dataset[Any], Generic[T, R]):
    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> R | ConfigError:
        try:
            return self._function(item)
        except ConfigError as error:
            return error


def _follow_the_rank(_: int) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the rank has yet to save


def _same(value: T) -> T:
    return value
