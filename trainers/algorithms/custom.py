"""algo=custom: the user's own module, with its own loss, on the user's own dataset."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from trainers.algorithms.base import gathering_for
from trainers.algorithms.context import Context
from trainers.algorithms.row_cursor import RowCursor
from trainers.config.errors import ConfigError
from trainers.config.targets import instantiate, load_target
from trainers.data.stream import EpochStream
from trainers.data.user_dataset import Batch, MicroBatchLoader, is_iterable, seed_all
from trainers.data.workers import map_in_workers
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.hf.state_dict import LazyStateDict, meta_parameters
from trainers.models.user_module import ModuleOutput, UserModule

log = logging.getLogger(__name__)

# One of these is part of every seed, so that no use of randomness shifts another.
TRAIN_STREAM = 0
EVAL_STREAM = 1
BUILD_STREAM = 2

COUNT = "count"  # The metric that carries the loss's denominator.


class Custom(RowCursor):
    """A batch is cut into micro-batches of `train.micro_rows` first, and those are dealt to the ranks.

    So the module meets the same micro-batches, with the same random numbers, on any number of ranks.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config = context.config
        data = config.data
        self._weights = LazyStateDict(config.model.weights) if config.model.weights else None
        self._dataset = self._build("data.dataset", data.dataset)
        self._held_out = self._build("data.eval_dataset", data.eval_dataset) if data.eval_dataset else None
        self._collate = _build_collator(data.collator)
        self._workers = data.workers or 0
        self._loader: Iterator[Batch] | None = None
        self.rows = len(self._dataset) if hasattr(self._dataset, "__len__") else None
        self._check()

    def roles(self) -> dict[str, Role]:
        return {ACTOR: Role(self._build_module, trainable=True)}

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        if self._loader is None:
            self._loader = self._start_loader()
        positions = self.next_positions()
        with self.context.timer("data"):
            micro_batches = [next(self._loader) for _ in self._local_micro_batches(positions)]
        self._cursor += len(positions)
        self.step_metrics = {"global_batch_size": len(positions)}
        if self.rows:
            self.step_metrics["epoch"] = self._cursor / self.rows
        yield Update(micro_batches, self.loss, divisor=COUNT)

    def loss(self, output: ModuleOutput, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return output.loss_sum, {**output.metric_sums, COUNT: output.denominator}

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if self._held_out is None:
            return {}
        config = self.context.config
        peers = self.context.peers
        seed = (config.seed, EVAL_STREAM)
        dataset = self._held_out
        if is_iterable(dataset):
            seed_all(seed)
            dataset = list(itertools.islice(dataset, config.eval.max_rows))
        positions = range(len(dataset))[: config.eval.max_rows]
        load = MicroBatchLoader(dataset, positions, self._collate, seed)
        micro_batches = map_in_workers(load, self._local_micro_batches(positions), self._workers)

        sums: Counter[str] = Counter()
        rounds = len(self._micro_batches(positions)[:: peers.size])  # Every rank makes as many calls.
        for _ in range(rounds):
            peers.stop_if_asked()
            one_or_none = list(itertools.islice(micro_batches, 1))
            for batch, output in engine.infer(ACTOR, one_or_none):
                loss, metrics = self.loss(output, batch)
                sums.update({name: value.item() for name, value in {"loss": loss, **metrics}.items()})
        peers.barrier()

        totals = peers.all_reduce_dict(sums)
        count = totals.pop(COUNT, 0)
        if not count:
            raise ConfigError("data.eval_dataset has no rows, or the module counts nothing in them.")
        return {f"eval/{name}": total / count for name, total in totals.items()}

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        measured = dict(measured)
        measured["tokens"] = measured.pop(COUNT, 0)
        return super().metrics(measured)

    def plan(self) -> dict[str, str]:
        config = self.context.config
        data = config.data.dataset["_target_"]
        if self.rows:
            data += f": {self.rows:,} rows"
        return {
            "model": config.model.module["_target_"],
            "data": data,
            "batch": f"{config.train.batch_size} rows, {config.train.micro_rows} at a time",
        }

    def why_no_gradient(self) -> str:
        return "The module counts nothing in these rows, or its loss does not depend on its parameters. Check both."

    def fetch(self) -> None:
        """Do nothing, since the user's code fetches what it needs."""

    def sources(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def demand(self) -> None:
        return None

    @contextlib.contextmanager
    def writer(self, engine: Engine) -> Iterator[Callable[[Path], None]]:
        actor = engine.structure(ACTOR)
        names = [name for name, _ in actor.named_weights()]
        with engine.fetching_weights() as fetch, gathering_for(actor.save, fetch(names)) as write:
            yield write

    def close(self) -> None:
        self._loader = None  # This ends its workers.

    def _check(self) -> None:
        config = self.context.config
        if self.rows == 0:
            raise ConfigError("data.dataset has no rows.")
        if is_iterable(self._dataset) and self._workers > 1:
            raise ConfigError("An iterable dataset has one order, and so one reader. Set data.workers to 0 or 1.")
        if self._held_out is not None and not hasattr(self._held_out, "__len__") and not config.eval.max_rows:
            raise ConfigError("data.eval_dataset has no length, and may have no end. Set eval.max_rows.")
        count = len(self._micro_batches(range(config.train.batch_size)))
        if count < self.context.peers.size:
            log.warning(f"A batch has {count} micro-batches, so some of the ranks are idle. Lower train.micro_rows.")

    def _build(self, key: str, node: dict[str, Any]) -> Any:
        seed_all((self.context.config.seed, BUILD_STREAM, *key.encode()))
        return instantiate(key, node)

    def _build_module(self) -> UserModule:
        settings = self.context.config.model
        with meta_parameters() if self._weights else contextlib.nullcontext():
            module = self._build("model.module", settings.module)
        model = UserModule(module, self.context.device.torch_device, self._weights, settings.blocks)
        # Its constructor may draw from a generator that no seed of ours reaches.
        initialized = [] if self._weights else list(model.parameters())
        self.context.peers.broadcast(0, [*initialized, *model.buffers()])
        return model

    def _start_loader(self) -> Iterator[Batch]:
        """Return this rank's micro-batches from the cursor to the end of the run."""
        config = self.context.config
        size = config.train.batch_size

        def wanted(cursor: int) -> Iterator[range]:
            for start in itertools.count(cursor, size):
                positions = self.within_run(range(start, start + size))
                if not positions:
                    return
                yield from self._local_micro_batches(positions)

        order = EpochStream(range(self.rows or 0), config.seed, config.data.shuffle)
        load = MicroBatchLoader(self._dataset, order, self._collate, (config.seed, TRAIN_STREAM))
        return map_in_workers(load, wanted(self._cursor), self._workers)

    def _micro_batches(self, positions: range) -> list[range]:
        size = self.context.config.train.micro_rows
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _local_micro_batches(self, positions: range) -> list[range]:
        peers = self.context.peers
        return self._micro_batches(positions)[peers.rank :: peers.size]


def _build_collator(node: dict[str, Any]) -> Any:
    """Return the collator. A class is built from its keys, and a function is given them beside the rows."""
    if not node:
        return default_collate
    is_class = isinstance(load_target("data.collator._target_", node["_target_"]), type)
    return instantiate("data.collator", {"_partial_": not is_class, **node})
