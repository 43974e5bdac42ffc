"""The first start of a later stage, which takes its weights and its optimizer's state from another run.

Once the stage has a checkpoint of its own, that holds all that it needs, and the other run's is not read again.
"""

import functools
from pathlib import Path
from typing import Any

from trainers.checkpoint import reading
from trainers.config.schema import Config
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.models.source import ModelSource
from trainers.run import stage_record
from trainers.run.checkpoint_record import DamagedCheckpoint

# Of an algorithm's `sources`, these describe the model. The others describe the data, which a stage may change.
_MODEL_SOURCES = ("model_fingerprint", "tokenizer_size", "vocabulary_digest")


class EarlierStage:
    """The checkpoint that `train.stage_from` names. Every rank makes each call.

    The constructor checks it against the config, before any weights are loaded.
    """

    def __init__(self, config: Config, peers: Peers) -> None:
        self._config = config
        self._peers = peers
        with peers.busy():
            self.path = Path(peers.run_on_main_process(lambda: str(stage_record.locate(config))))
            try:
                self.record = reading.read_verified(self.path, peers, functools.partial(stage_record.check, config))
            except DamagedCheckpoint as damage:
                raise stage_record.damaged(config, damage) from None

    def check_model(self, model: ModelSource, sources: dict[str, Any]) -> None:
        """Raise ConfigError for the differences that show only once the model's files are open."""
        before = self.record["sources"]
        found = []
        for key in _MODEL_SOURCES:
            if key in before and before[key] != sources.get(key):
                found.append(f"its {key.replace('_', ' ')} was {before[key]}, and is {sources.get(key)}")
        if not getattr(model.config.get_text_config(), "rope_parameters", None):
            changed = stage_record.changed_positions(self._config, self.record)
            found += [f"{key} has changed, which takes rotary positions" for key in changed]
        if found:
            raise stage_record.mismatch(self._config, found)

    def restore(self, engine: Engine) -> None:
        """Load the weights and the optimizer's state."""
        reading.load(self.path, self.record, engine, self._peers)
