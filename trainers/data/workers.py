"""An ordered `map` that runs ahead in worker processes."""

import itertools
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from trainers.config.errors import ConfigError
from trainers.planning import host_memory
from trainers.run.signals import die_with_parent

T = TypeVar("T")
R = TypeVar("R")


def map_in_workers(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed in that many processes, or with 0 in this one."""
    loader: DataLoader[Any] = DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=items,
        collate_fn=_identity,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # The user's objects need not be picklable.
        worker_init_fn=_init_worker,
        generator=torch.Generator(),  # Else it would draw from the global one, and only on the ranks that load.
    )
    for result in loader:
        if isinstance(result, ConfigError):
            raise result
        yield result


def map_on_free_cores(
    function: Callable[[T], R],
    items: Iterator[T],
    workers: int | None,
    first_items: int,
    worker_bytes: int,
    ranks_at_work: int,
) -> Iterator[R]:
    """Do as `map_in_workers` does, and where `workers` is None, with this rank's share of the node's cores and memory.

    The first items are then computed here, so that workers start only once the input proves large.
    """
    if workers is not None:
        yield from map_in_workers(function, items, workers)
        return
    yield from map(function, itertools.islice(items, first_items))
    for next_item in items:
        cores = len(os.sched_getaffinity(0))
        workers = min(cores, host_memory.available_bytes() // worker_bytes) // ranks_at_work
        yield from map_in_workers(function, itertools.chain([next_item], items), workers if workers > 1 else 0)


class _FunctionDataset(Dataset[Any], Generic[T, R]):
    """A function as a map-style dataset, whose indices are the function's arguments."""

    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> R | ConfigError:
        try:
            return self._function(item)
        except ConfigError as error:
            return error  # If it were raised, the DataLoader would add the worker's traceback to its message.


def _init_worker(worker_id: int) -> None:
    die_with_parent()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Else each worker would start a thread for each core.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the rank has yet to save.


def _identity(value: T) -> T:
    return value
