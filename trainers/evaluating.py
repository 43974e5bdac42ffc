"""The `preview` and `evaluate` commands: a run's own data and scoring, with no training."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainers.algorithms.base import Context
from trainers.checkpoint import identity
from trainers.checkpoint.files import TensorReader
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.devices import Device
from trainers.engines.base import ACTOR, Role
from trainers.models.base import Model
from trainers.peers import Peers
from trainers.reporting.console import show_plan
from trainers.reporting.jsonl import Records
from trainers.run import open_algorithm
from trainers.timing import Timer


def preview(config: Config, folder: Path, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    context = Context(config, folder, device, peers, Timer(device))
    with open_algorithm(context, needs_weights=False) as algorithm:
        found = algorithm.preview(config.preview_rows)
        show_plan(algorithm.plan())
        found.show(context.model.tokenizer)


def evaluate(config: Config, folder: Path, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    saved = _open_checkpoint(config) if config.eval.checkpoint else None
    peers = peers.data_parallel(config.engine.tp, config.engine.pp)
    context = Context(config, folder, device, peers, Timer(device))
    with open_algorithm(context) as algorithm:
        peers.meet(config.hw.backend, device)
        build = algorithm.roles()[ACTOR].build
        roles = {ACTOR: Role(lambda: _frozen(build(), saved), trainable=False)}
        with peers.busy():
            engine = load_target("engine._target_", config.engine._target_)(config, device, peers, roles)
        if not (metrics := algorithm.evaluate(engine)):
            raise ConfigError(
                "There is nothing to evaluate on. Set data.eval, or data.eval_dataset for your own module."
            )
        if peers.is_first:
            records = Records(folder, None)
            records.step(0, metrics, None)
            records.close("finished")
            scores = {name.removeprefix("eval/"): f"{value:.4f}" for name, value in metrics.items()}
            facts = {key: text for key, text in algorithm.plan().items() if key == "model"}
            show_plan(
                facts
                | ({"checkpoint": str(config.eval.checkpoint)} if saved else {})
                | scores
                | {"folder": str(folder)}
            )


def _open_checkpoint(config: Config) -> TensorReader:
    path = Path(str(config.eval.checkpoint)).expanduser()
    try:
        was = json.loads((path / "state.json").read_bytes())["run"]
    except (OSError, ValueError, KeyError):
        raise ConfigError(f"eval.checkpoint={path} is no checkpoint. Give a run's checkpoints/step-N.") from None
    now = identity.values(config)
    if odd := [f"{key}={value}" for key, value in was.items() if key.startswith("model.") and value != now[key]]:
        raise ConfigError(f"eval.checkpoint={path} was trained with {', '.join(odd)}. Add that.")
    return TensorReader(path / ACTOR)


def _frozen(model: Any, saved: TensorReader | None) -> Model:
    """With the checkpoint's weights in place of those that were trained."""
    trained = {name for name, parameter in model.named_weights() if parameter.requires_grad}
    initial = model.initial_weights

    def weights(wanted: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        assert saved
        yield from initial(set(wanted) - trained)
        yield from ((name, saved(name)["weight"]) for name in sorted(trained & set(wanted)))

    if saved:
        model.initial_weights = weights
        for name, tensor in model.named_state():
            tensor.copy_(saved(name)["buffer"])
    return model.requires_grad_(False)
