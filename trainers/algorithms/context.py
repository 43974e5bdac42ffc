"""What an algorithm is given: the config, its rank's device and peers, and the configured data and model."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar

from trainers.config.corpus_files import corpus_tokenizer
from trainers.config.errors import ConfigError
from trainers.config.eval_sets import held_out_data
from trainers.config.schema import Config, DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.images.reader import ImageReader
from trainers.data.sources.source import joint_digest
from trainers.data.tokenized.mixture import Mixture, check_vocabulary
from trainers.data.tokenized.shares import Ranks
from trainers.data.tokenized.table import RowEncoder
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.models.source import ModelSource
from trainers.planning.layout import check_can_read_images
from trainers.timing import Timer

T = TypeVar("T")


@dataclass
class Context:
    """One rank's view of the run. The model's files are opened only when an algorithm first asks for them."""

    config: Config
    device: Device
    peers: Peers  # The data-parallel ranks.
    steps: tuple[int, int] = (0, 0)  # The steps taken so far, and those of the whole run. The loop keeps them.
    progress: Callable[[str, int, int], None] = lambda *_: None  # The loop sets it to the sinks' `progress`.
    resumed_model: dict[str, Any] | None = None  # The `model_record` of the checkpoint that the run goes on from.

    def __post_init__(self) -> None:
        self.folder = self.config.folder
        self.timer = Timer(self.device)
        self.cache = Cache(is_preparing=self.config.command == "prepare")
        self.has_read_sets = False  # An algorithm of the user's own may know only data.eval.
        self.data_digest: str | None = None  # It is set once the training data has been read.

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
        day = (self.resumed_model or {}).get("day")
        if not day:
            day = self.peers.run_on_main_process(lambda: date.today().isoformat())
        return date.fromisoformat(day)

    @property
    def ranks(self) -> Ranks | None:
        """The ranks that share the tokenizing, if there are several."""
        return Ranks(self.peers.coordinator, self.device.local_world_size) if self.peers.world.size > 1 else None

    @property
    def is_on_fast_path(self) -> bool:
        """Whether the configured language model has been built, and runs on the fast path."""
        return self._has_used("model") and self.model.is_on_fast_path

    def chat_formatter(self) -> ChatFormatter:
        return ChatFormatter(self.config.data, self.model.tokenizer, self.day, self.model.image_processor)

    def model_record(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of the language model, if the algorithm has one."""
        record = self.model.record() if self._has_used("model") else {}
        if self._has_used("day"):
            record = record | {"day": self.day.isoformat()}
        return record

    def table(self, split: str, encoder: RowEncoder[T], data: DataConfig | None = None) -> Mixture[T]:
        """Return the tokenized rows of `data.train` or `data.eval`. Every rank makes the call.

        One of eval.sets comes as a `data` block of its own.
        """
        limit = self.config.eval.max_rows if split == "eval" else None
        processor = self.model.image_processor
        images = (
            ImageReader(processor, self.config.data.fetch_images, self.config.rollout.has_turns) if processor else None
        )
        table = Mixture.load(data or self.config.data, split, encoder, self.cache, limit, self.ranks, images)
        has_images = bool(images and table.column("image_count").any())
        if has_images:
            check_can_read_images(self.config)
            self.model.use_images()
        elif split == "train" and not self.config.model.freeze_vision:
            raise ConfigError("model.freeze_vision=false would train nothing, since no row has an image. Leave it out.")
        check_vocabulary(table, self.model.vocabulary)
        if split == "train":
            self.data_digest = table.digest
            if has_images:
                pictures = hashlib.sha256(table.column("image_digest").tobytes()).hexdigest()
                self.data_digest = joint_digest([table.digest, pictures])
        return table

    def check_max_length(self, max_length: int | None) -> None:
        """Raise ConfigError if sequences of `data.max_length` would not fit the model's context."""
        limit = self.model.context_length
        if max_length and limit and max_length > limit:
            raise ConfigError(f"data.max_length={max_length} exceeds the model's context of {limit} tokens. Lower it.")

    def describe_eval(self, count: int) -> str:
        """Return the plan's words for the rows or tokens that are evaluated."""
        if self.config.data.evaluates_on_train and self.config.command != "evaluate":
            return f"none held out, {count:,} of them evaluated"
        return f"{count:,} held out" if count else "none held out"

    def held_out_data(self) -> dict[str | None, DataConfig]:
        """Return what to read as the split `eval` for each held-out set, by its name. `data.eval` has none."""
        self.has_read_sets = True
        return held_out_data(self.config)

    def release(self) -> None:
        """Free what was kept for building the models, once an engine has them."""
        if self._has_used("model"):
            self.model.release()

    def _has_used(self, cached_property: str) -> bool:
        return cached_property in vars(self)
