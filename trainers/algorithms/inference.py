"""Runs a role's model without a gradient over a batch that every rank knows whole."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from trainers.algorithms.context import Context
from trainers.data.pack import Pack
from trainers.data.sample import Unit, split_for_rank
from trainers.engines.base import Engine

T = TypeVar("T")

ROWS_PER_RANK = 16  # At least this many go between two chances to stop.


def infer_batch(context: Context, engine: Engine, role: str, units: Sequence[Unit]) -> Iterator[tuple[Pack, Any]]:
    """Yield this rank's packs, each with the model's output. A step's batch is divided just as its update is."""
    peers = context.peers
    parts = (split_for_rank(chunk, peers.rank, peers.size) for chunk in chunks_of(context, units))
    return infer_parts(context, engine, role, parts)


def chunks_of(context: Context, units: Sequence[T]) -> list[Sequence[T]]:
    """Cut a batch into the chunks that are divided among the ranks one at a time."""
    samples_in_step = 2 * context.config.train.batch_size  # A row may give two.
    chunk_size = max(samples_in_step, ROWS_PER_RANK * context.peers.size)
    return [units[start : start + chunk_size] for start in range(0, len(units), chunk_size)]


def infer_parts(
    context: Context, engine: Engine, role: str, parts: Iterable[Sequence[Unit]]
) -> Iterator[tuple[Pack, Any]]:
    """Yield the packs of this rank's part of each chunk, each with the model's output."""
    for part in parts:
        context.peers.stop_if_asked()
        yield from engine.infer(role, part)
    context.peers.barrier()
