"""algo=custom: the user's own module, with its own loss, on the user's own dataset."""

import contextlib
import functools
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError
from trainers.config.targets import instantiate, load_target
from trainers.data.stream import EpochStream
from trainers.data.user_dataset import Batch, MicroBatchLoader, is_iterable, seed_all
from trainers.data.workers import map_in_workers
from trainers.engines.base import ACTOR, Engine, Role, Update
from trainers.models.hf.state_dict import LazyStateDict, meta_parameters
from trainers.models.user_module import ModuleOutput, UserModule

log = logging.getLogger(__name__)

TRAIN_STREAM, EVAL_STREAM, BUILDING = range(3)
COUNT = "count"


class Custom(Algorithm):
    """A batch is cut into micro-batches of `train.micro_rows` first, and those are dealt to the ranks.

    So the module meets the same micro-batches, with the same random numbers, on any number of ranks.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, data = context.config, context.config.data
        self._stored = LazyStateDict(config.model.weights) if config.model.weights else None
        self._dataset = self._build("data.dataset", data.dataset)
        self._held_out = self._build("data.eval_dataset", data.eval_dataset) if data.eval_dataset else None
        self._collate = _collator(data.collator)
        self.rows = len(self._dataset) if hasattr(self._dataset, "__len__") else None
        if self.rows == 0:
            raise ConfigError("data.dataset has no rows.")
        self._workers = data.workers or 0
        if is_iterable(self._dataset) and self._workers > 1:
            raise ConfigError("An iterable dataset has one order, and so one reader. Set data.workers to 0 or 1.")
        if not (self._held_out is None or hasattr(self._held_out, "__len__") or config.eval.max_rows):
            raise ConfigError("data.eval_dataset has no length, and may have no end. Set eval.max_rows.")
        self._cursor = 0
        self._loader: Iterator[Batch] | None = None
        if (pieces := len(self._cut(range(config.train.batch_size)))) < context.peers.size:
            log.warning(f"A batch has {pieces} micro-batches, so some of the ranks are idle. Lower train.micro_rows.")

    def fetch(self) -> None:
        pass

    def roles(self) -> dict[str, Role]:
        def build() -> UserModule:
            settings = self.context.config.model
            with meta_parameters() if self._stored else contextlib.nullcontext():
                module = self._build("model.module", settings.module)
            model = UserModule(module, self.context.device.torch_device, self._stored, settings.blocks)
            # Its constructor may draw from a generator that no seed of ours reaches.
            self.context.peers.broadcast(0, [*(() if self._stored else model.parameters()), *model.buffers()])
            return model

        return {ACTOR: Role(build, trainable=True)}

    def plan(self) -> dict[str, str]:
        config = self.context.config
        return {
            "model": config.model.module["_target_"],
            "data": config.data.dataset["_target_"] + (f": {self.rows:,} rows" if self.rows else ""),
            "batch": f"{config.train.batch_size} rows, {config.train.micro_rows} at a time",
        }

    def batches(self, engine: Engine, step: int) -> Iterator[Update]:
        config, size = self.context.config, self.context.config.train.batch_size
        if self._loader is None:
            order = EpochStream(range(self.rows or 0), config.seed, config.data.shuffle)
            batcher = MicroBatchLoader(self._dataset, order, self._collate, (config.seed, TRAIN_STREAM))
            batches = (self.within_run(range(start, start + size)) for start in itertools.count(self._cursor, size))
            wanted = (piece for batch in itertools.takewhile(len, batches) for piece in self._mine(batch))
            self._loader = map_in_workers(batcher, wanted, self._workers)
        positions = self.within_run(range(self._cursor, self._cursor + size))
        with self.context.timer("data"):
            mine = [next(self._loader) for _ in self._mine(positions)]
        self._cursor += len(positions)
        self.step_metrics = {"global_batch_size": len(positions)}
        if self.rows:
            self.step_metrics["epoch"] = self._cursor / self.rows
        yield Update(mine, self.loss, divisor=COUNT)

    def rows_taken(self) -> int:
        return self._cursor

    def why_no_gradient(self) -> str:
        return "The module counts nothing in these rows, or its loss does not depend on its parameters. Check both."

    def loss(self, sums: ModuleOutput, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return sums.loss_sum, {**sums.metric_sums, COUNT: sums.denominator}

    def metrics(self, measured: dict[str, float]) -> dict[str, float]:
        others = {name: value for name, value in measured.items() if name != COUNT}
        return super().metrics(others | {"tokens": measured.get(COUNT, 0)})

    def evaluate(self, engine: Engine) -> dict[str, float]:
        if self._held_out is None:
            return {}
        config, peers, dataset = self.context.config, self.context.peers, self._held_out
        if is_iterable(dataset):
            seed_all((config.seed, EVAL_STREAM))
            dataset = list(itertools.islice(dataset, config.eval.max_rows))
        order = range(len(dataset))[: config.eval.max_rows]
        batcher = MicroBatchLoader(dataset, order, self._collate, (config.seed, EVAL_STREAM))
        sums: Counter[str] = Counter()
        batches = map_in_workers(batcher, self._mine(order), self._workers)
        for _ in self._cut(order)[:: peers.size]:  # as often on every rank
            peers.stop_if_asked()
            for batch, output in engine.infer(ACTOR, list(itertools.islice(batches, 1))):
                loss, metrics = self.loss(output, batch)
                sums.update({name: value.item() for name, value in {"loss": loss, **metrics}.items()})
        peers.barrier()
        totals = peers.all_reduce_dict(sums)
        if not (count := totals.pop(COUNT, 0)):
            raise ConfigError("data.eval_dataset has no rows, or the module counts nothing in them.")
        return {f"eval/{name}": value / count for name, value in totals.items()}

    def state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def load_state(self, state: dict[str, Any]) -> None:
        self._cursor = state["cursor"]

    @contextlib.contextmanager
    def writer(self, engine: Engine) -> Iterator[Callable[[Path], None]]:
        actor = engine.structure(ACTOR)
        with engine.fetching_weights() as fetch:
            weights = fetch([name for name, _ in actor.named_weights()])
            yield functools.partial(actor.save, weights)
            deque(weights, maxlen=0)  # the others take their part in gathering it here

    def sources(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def demand(self) -> None:
        return None

    def close(self) -> None:
        self._loader = None  # which ends its workers

    def _build(self, key: str, node: dict[str, Any]) -> Any:
        seed_all((self.context.config.seed, BUILDING, *key.encode()))
        return instantiate(key, node)

    def _cut(self, rows: range) -> list[range]:
        size = self.context.config.train.micro_rows
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _mine(self, rows: range) -> list[range]:
        return self._cut(rows)[self.context.peers.rank :: self.context.peers.size]


def _collator(node: dict[str, Any]) -> Any:
    """A class is built from its keys, and a function is given them beside the rows."""
    if not node:
        return default_collate
    is_class = isinstance(load_target("data.collator._target_", node["_target_"]), type)
    return instantiate("data.collator", {"_partial_": not is_class, **node})
