"""Runs a role's model without a gradient over a batch that every rank has whole."""

from collections.abc import Iterator, Sequence
from typing import Any

from trainers.algorithms.context import Context
from trainers.data.pack import Pack
from trainers.data.sample import Unit, split_for_rank
from trainers.engines.base import Engine

ROWS_PER_RANK = 16  # At least this many go between two chances to stop.


def infer_batch(context: Context, engine: Engine, role: str, units: Sequence[Unit]) -> Iterator[tuple[Pack, Any]]:
    """Yield this rank's packs, each with the model's output. A step's batch is divided just as its update is."""
    peers = context.peers
    samples_in_step = 2 * context.config.train.batch_size  # A row may give two.
    chunk_size = max(samples_in_step, ROWS_PER_RANK * peers.size)
    for start in range(0, len(units), chunk_size):
        peers.stop_if_asked()
        yield from engine.infer(role, split_for_rank(units[start : start + chunk_size], peers.rank, peers.size))
    peers.barrier()
