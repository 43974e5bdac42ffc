"""What an algorithm is given: the config, its rank's device and peers, and the configured data and model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from trainers.config.inputs import corpus_tokenizer
from trainers.config.schema import Config
from trainers.data.cache import Cache
from trainers.data.tokenized.mixture import Mixture, check_vocabulary
from trainers.data.tokenized.table import RowEncoder
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.source import ModelSource
from trainers.timing import Timer

T = TypeVar("T")


@dataclass
class Context:
    config: Config
    device: Device
    peers: Peers
    steps: tuple[int, int] = (0, 0)  # taken so far, and in all; the loop keeps it
    progress: Callable[[str, int, int], None] = lambda *_: None  # as a Sink's; the loop sets it
    resumed_model: dict[str, Any] | None = None  # the `model_record` of the checkpoint that it goes on from

    def __post_init__(self) -> None:
        self.folder, self.timer = self.config.folder, Timer(self.device)
        self.cache = Cache(is_preparing=self.config.command == "prepare")
        self.data_digest: str | None = None  # of the content that is trained on, once that has been read

    @functools.cached_property
    def model(self) -> ModelSource:
        """The language model, for algorithms that train one."""
        config = self.config
        tokenizer = config.model.tokenizer or corpus_tokenizer(config)
        return ModelSource(
            config.model,
            config.seed,
            self.device,
            self.cache,
            self.peers.run_on_main_process,
            self.resumed_model,
            tokenizer,
        )

    @functools.cached_property
    def day(self) -> date:
        """The day on which the run began, which a chat template may write into each prompt."""
        stored = (self.resumed_model or {}).get("day")
        return date.fromisoformat(stored or self.peers.run_on_main_process(lambda: date.today().isoformat()))

    def model_record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the language model, if the algorithm has one."""
        record = self.model.record() if "model" in vars(self) else {}
        return record | {"day": self.day.isoformat()} if "day" in vars(self) else record

    def table(self, split: str, encoding: RowEncoder[T]) -> Mixture[T]:
        """The tokenized rows of `data.train` or `data.eval`."""
        data, limit = self.config.data, self.config.eval.max_rows if split == "eval" else None
        if self.peers.world.size > 1:  # The first rank tokenizes, since only its progress is shown.
            self.peers.run_on_main_process(lambda: len(Mixture.load(data, split, encoding, self.cache, limit)))
        table = Mixture.load(data, split, encoding, self.cache, limit)
        check_vocabulary(table, self.model.vocabulary)
        if split == "train":
            self.data_digest = table.digest
        return table

    def describe_eval(self, count: int) -> str:
        """Return the plan's words for the rows or tokens that are evaluated."""
        if self.config.data.evaluates_on_train and self.config.command != "evaluate":
            return f"none held out, {count:,} of them evaluated"
        return f"{count:,} held out" if count else "none held out"

    def release(self) -> None:
        """Once an engine has the models."""
        if "model" in vars(self):
            self.model.release()
