"""`evaluate`: a run's own data and scoring, with no training."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainers.algorithms.context import Context
from trainers.checkpoint.files import TensorReader
from trainers.commands.build import build_engine, open_algorithm
from trainers.config import identity
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.engines.base import ACTOR, Role
from trainers.models.base import Model
from trainers.ranks.peers import Peers
from trainers.reporting.console import show_example, show_plan
from trainers.reporting.records import Records, write_config


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    saved = _open_checkpoint(config) if config.eval.checkpoint else None
    context = Context(config, device, peers.data_parallel(config.engine.tp, config.engine.pp))
    with open_algorithm(context) as algorithm:
        peers.meet(config.hw.backend, device)
        build = algorithm.roles()[ACTOR].build
        with peers.busy():
            engine = build_engine(context, {ACTOR: Role(lambda: _frozen(build(), saved), trainable=False)})
        if not (metrics := algorithm.evaluate(engine)):
            raise ConfigError(
                "There is nothing to evaluate on. Set data.eval, or for your own module data.eval_dataset."
            )
        if peers.is_first:
            records = Records(config.folder, None, device)
            records.step(0, metrics, None)
            records.close("finished")
            write_config(config, is_resumed=False)
            if algorithm.example:
                show_example("The first response", algorithm.example)
            plan = algorithm.plan()
            facts = {"model": plan.get("model"), "checkpoint": config.eval.checkpoint, "data": plan.get("data")}
            scores = {name.removeprefix("eval/"): f"{value:.4f}" for name, value in metrics.items()}
            show_plan({k: text for k, text in facts.items() if text} | scores | {"folder": str(config.folder), **notes})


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
