"""Runs a role's model without a gradient over a batch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from trainers.algorithms.context import Context
from trainers.data.pack import Pack
from trainers.data.sample import Unit, split_for_rank
from trainers.engines.base import Engine

T = TypeVar("T")

ROWS_PER_RANK = 16  # At least this many go between two chances to stop.


def infer_batch(context: Context, engine: Engine, role: str, units: Sequence[Unit]) -> Iterator[tuple[Pack, Any]]:
    """Yield this rank's packs of a batch that every rank has whole, each with the model's output."""
    peers = context.peers
    parts = (split_for_rank(chunk, peers.rank, peers.size) for chunk in chunks_of(context, units))
    return infer_parts(context, engine, role, parts)


def infer_own(context: Context, engine: Engine, role: str, units: Sequence[Unit]) -> Iterator[tuple[Pack, Any]]:
    """Yield the packs of this rank's own units, each with the model's output. Those of a step are its update's."""
    size = _chunk_size(context)
    most = int(context.peers.all_reduce_max({"": len(units)})[""])  # All ranks must make as many passes.
    return infer_parts(context, engine, role, (units[start : start + size] for start in range(0, most, size)))


def chunks_of(context: Context, units: Sequence[T]) -> list[Sequence[T]]:
    """Cut a batch into the chunks that are divided among the ranks one at a time."""
    size = _chunk_size(context)
    return [units[start : start + size] for start in range(0, len(units), size)]


def infer_parts(
    context: Context, engine: Engine, role: str, parts: Iterable[Sequence[Unit]]
) -> Iterator[tuple[Pack, Any]]:
    """Yield the packs of this rank's part of each chunk, each with the model's output."""
    for part in parts:
        context.peers.stop_if_asked()
        yield from engine.infer(role, part)
    context.peers.barrier()


def _chunk_size(context: Context) -> int:
    samples_in_step = 2 * context.config.train.batch_size  # A row may give two.
    return max(samples_in_step, ROWS_PER_RANK * context.peers.size)
