"""`evaluate`: a run's own data and scoring, with no training."""

import functools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainers.algorithms.context import Context
from trainers.checkpoint.export import formatting_of
from trainers.checkpoint.files import TensorReader, verify
from trainers.commands.build import build_engine, open_algorithm
from trainers.config import inputs
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.secrets.redaction import is_marked, unknown_secret
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Role
from trainers.models.base import Model
from trainers.reporting.console import show_example, show_plan
from trainers.reporting.records import Records, restrict_rows, write_config
from trainers.run import changes, checkpoint_record, identity, run_folder
from trainers.run.checkpoint_record import DamagedCheckpoint, Record


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    peers.run_on_main_process(lambda: run_folder.require_own(config.folder))
    if config.eval.checkpoint:
        path = Path(config.eval.checkpoint).expanduser()
        with peers.busy():
            record = peers.run_on_main_process(functools.partial(_checked_record, path, config))
        if not (path / ACTOR).is_dir():
            raise ConfigError(f"eval.checkpoint={path} is not on every node. Put it in a folder that they share.")
        saved, trained_with, model = TensorReader(path / ACTOR), record["settings"], record["model"]
    else:
        exported = Path(config.model.lora.init or config.model.path).expanduser()
        saved, trained_with, model = None, peers.run_on_main_process(lambda: formatting_of(exported)), None
    adopted = _adopt_formatting(config, trained_with)
    context = Context(config, device, peers.data_parallel(config.engine.tp, config.engine.pp), resumed_model=model)
    with open_algorithm(context) as algorithm:
        peers.init_process_group(config.hw.backend, device)
        build = algorithm.roles()[ACTOR].build
        with peers.busy():
            engine = build_engine(context, {ACTOR: Role(lambda: _frozen(build(), saved), trainable=False)})
        if peers.is_main_process:
            run_folder.set_aside_results(config.folder)
            restrict_rows(config)
            write_config(config)  # Now, so that the folder is known as a run's if the evaluation fails.
        if not (metrics := algorithm.evaluate(engine)):
            raise ConfigError(
                "There is nothing to evaluate on. Set data.eval, or for your own module data.eval_dataset."
            )
        if peers.is_main_process:
            records = Records(config.folder, None, device)
            records.step(0, metrics, None)
            records.close("finished")
            if algorithm.example:
                show_example("The first response", algorithm.example)
            plan = algorithm.plan()
            facts = {"model": plan.get("model"), "checkpoint": config.eval.checkpoint, "data": plan.get("data")}
            facts["as trained"] = ", ".join(adopted)
            scores = {name.removeprefix("eval/"): f"{value:.4f}" for name, value in metrics.items()}
            show_plan({k: text for k, text in facts.items() if text} | scores | {"folder": str(config.folder), **notes})


def _checked_record(path: Path, config: Config) -> Record:
    if not (path / "state.json").is_file():
        raise ConfigError(f"eval.checkpoint={path} is no checkpoint. Give a run's checkpoints/step-N.")
    try:
        record = checkpoint_record.read(path)
        model_keys = {key: value for key, value in record["run"].items() if key.startswith("model.")}
        if found := list(identity.differences(record | {"run": model_keys}, identity.of(config))):
            raise ConfigError(f"eval.checkpoint={path} is of another model: {'; '.join(found)}. Give the run's keys.")
        key, template = "data.chat_template", record["settings"].get("data.chat_template")
        digests = record["contents"].get(key)
        if digests and config.data.chat_template is None and digests != [inputs.digest_of(template)]:
            raise ConfigError(
                f"eval.checkpoint={path} was trained with {template}, which has changed since. Set {key}."
            )
        verify(path, {name: crc for name, crc in record["files"].items() if name.startswith(f"{ACTOR}/")})
    except DamagedCheckpoint as damage:
        raise ConfigError(f"eval.checkpoint={path} is damaged ({damage}). Give another checkpoint.") from None
    return record


def _adopt_formatting(config: Config, trained_with: changes.Settings) -> list[str]:
    """Give the run's values to the keys that format rows, unless they are set. Returns the keys that changed."""
    now, defaults = changes.settings(config), changes.settings(Config())
    keys = list(changes.FORMATTING)
    needs = config.algo.needs
    if trained_with.get("algo.needs.rows") == needs.rows and not needs.sampler:
        keys.append("data.max_length")  # The loss depends on where rows and windows are cut.
    adopted = []
    for key, value in trained_with.items():
        if changes.is_among(key, keys) and now.get(key) == defaults.get(key) != value:
            if is_marked(value):
                raise unknown_secret(key)
            *blocks, name = key.split(".")[1:]
            node = functools.reduce(lambda outer, block: outer.setdefault(block, {}), blocks, vars(config.data))
            node[name] = value
            adopted.append(key)
    return adopted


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
