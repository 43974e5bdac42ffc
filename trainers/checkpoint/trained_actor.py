"""The actor of a checkpoint, for commands that read it and train nothing."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from trainers.checkpoint import tensor_files
from trainers.config.errors import ConfigError
from trainers.config.files import digest_of
from trainers.config.schema import Config
from trainers.engines.base import ACTOR, FetchWeights
from trainers.models.base import Model
from trainers.run import checkpoint_record, identity
from trainers.run.checkpoint_record import DamagedCheckpoint, Record


def read_checked(path: Path, config: Config, label: str) -> Record:
    """Return a checkpoint's record, if its actor is whole and of the configured model. Messages begin with `label`."""
    if not (path / "state.json").is_file():
        raise ConfigError(f"{label} is no checkpoint. Give a run's checkpoints/step-N.")
    try:
        record = checkpoint_record.read(path)
        model_keys = {key: value for key, value in record["run"].items() if key.startswith("model.")}
        differences = "; ".join(identity.differences(record | {"run": model_keys}, identity.of(config)))
        if differences:
            raise ConfigError(f"{label} is of another model: {differences}. Give the run's keys.")

        key = "data.chat_template"
        template = record["settings"].get(key)
        digests = record["contents"].get(key)
        if digests and config.data.chat_template is None and digests != [digest_of(template)]:
            raise ConfigError(f"{label} was trained with {template}, which has changed since. Set {key}.")
        actor_files = {name: crc for name, crc in record["files"].items() if name.startswith(f"{ACTOR}/")}
        tensor_files.verify(path, actor_files)
    except DamagedCheckpoint as damage:
        raise ConfigError(f"{label} is damaged ({damage}). Give another checkpoint.") from None
    return record


def load_from(model: Any, checkpoint: tensor_files.TensorReader) -> None:
    """Set a new model to start from the checkpoint. What it does not train still comes from the model's files."""
    trained = set(_trained_names(model))
    untrained_weights = model.initial_weights

    def weights(wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from untrained_weights(set(wanted) - trained)
        for name in sorted(trained & set(wanted)):
            yield name, checkpoint(name)["weight"]

    model.initial_weights = weights
    for name, buffer in model.named_state():
        buffer.copy_(checkpoint(name)["buffer"])


class StoredActor:
    """Takes an engine's place for an algorithm's `writer`. It reads each weight from the checkpoint as it is asked for.

    `model` is the actor as it is built, whose parameters stay placeholders.
    """

    def __init__(self, model: Model, checkpoint: tensor_files.TensorReader) -> None:
        self._model = model
        self._checkpoint = checkpoint
        load_from(model, checkpoint)
        list(model.initial_weights(()))  # It fills in the buffers that the model's files hold.

    def structure(self, role: str) -> Any:
        _require_actor(role)
        return self._model

    def weights(self, role: str) -> Iterator[tuple[str, Tensor]]:
        _require_actor(role)
        return ((name, self._checkpoint(name)["weight"]) for name in _trained_names(self._model))

    @contextlib.contextmanager
    def fetching_weights(self) -> Iterator[FetchWeights]:
        yield self._model.initial_weights


def _trained_names(model: Model) -> list[str]:
    return [name for name, parameter in model.named_weights() if parameter.requires_grad]


def _require_actor(role: str) -> None:
    if role != ACTOR:
        raise ConfigError(f"The algorithm's `writer` asks for the role `{role}`, and `export` reads only the actor.")
