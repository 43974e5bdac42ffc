"""Builds a run's parts from its config, cheapest checks first, and hands them to the loop."""

import contextlib
import importlib.util
import logging
import math
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from trainers.algorithms.base import Algorithm, CannotLearn, Context
from trainers.checkpoint.store import Checkpoints
from trainers.config import memory
from trainers.config.compose import to_dict
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.layout import check_mesh, describe
from trainers.config.schema import Config, TrainConfig
from trainers.config.targets import load_target
from trainers.devices import Device, is_out_of_memory
from trainers.engines.base import Engine
from trainers.loop import Loop
from trainers.peers import Peers, Stop
from trainers.reporting.console import Display, show_plan
from trainers.reporting.jsonl import Records
from trainers.reporting.report import Report
from trainers.reporting.sink import Sink
from trainers.reporting.wandb import Wandb
from trainers.timing import Timer

log = logging.getLogger(__name__)


def prepare(config: Config, folder: Path, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    context = Context(config, folder, device, peers, Timer(device))
    with open_algorithm(context) as algorithm:
        show_plan(algorithm.plan() | {"cache": str(context.cache.folder), **notes})
    log.info("Prepared. Runs that share this cache and the hub's will not ask the hub for any of it.")


def train(config: Config, folder: Path, device: Device, peers: Peers, notes: Mapping[str, str] | None = None) -> None:
    """`notes` are further lines for the plan."""
    torch.manual_seed(config.seed)
    _require_loggers(config)
    check_mesh(config.engine, peers.size, None)
    checkpoints = Checkpoints(folder, config, peers)
    peers = peers.data_parallel(config.engine.tp, config.engine.pp)
    context = Context(config, folder, device, peers, Timer(device))
    with open_algorithm(context) as algorithm:
        checkpoints.confirm(algorithm.sources())
        peers.meet(config.hw.backend, device)
        steps = _length(config.train, algorithm.rows)
        if checkpoints.step and checkpoints.step > steps:
            raise ConfigError(f"{folder} is at step {checkpoints.step}, past this run's {steps}. Raise train.steps.")
        notes = _settle_engine(context, algorithm) | dict(notes or {})
        with peers.busy():
            engine = _engine(context, algorithm)
            if (state := checkpoints.restore(engine)) is not None:
                algorithm.load_state(state)
        peers.wait()  # no rank has found a mistake, so the folder may change
        if peers.is_first:
            if checkpoints.step == steps:
                log.warning(f"This run has taken its {steps} steps, so nothing is trained. Raise train.steps to go on.")
            else:
                _record(config, folder / "config.yaml", is_resumed=checkpoints.step is not None)
            show_plan(_plan(context, algorithm, engine, steps, checkpoints.step) | notes)
        with (
            contextlib.suppress(Stop),
            _saving_on_signals(peers),
            _sinks(context, steps, checkpoints) as sinks,
            _advising(config),
        ):
            Loop(context, algorithm, engine, checkpoints, sinks, steps).run()


@contextlib.contextmanager
def open_algorithm(context: Context, needs_weights: bool = True) -> Iterator[Algorithm]:
    log.info("Loading the data and the model...")
    with contextlib.ExitStack() as stack:
        with context.peers.busy():
            algorithm = load_target("algo._target_", context.config.algo._target_)(context)
            stack.callback(algorithm.close)
            check_mesh(context.config.engine, None, (algorithm.demand() or [None])[0])
            if needs_weights:
                algorithm.fetch()
        yield algorithm


def _engine(context: Context, algorithm: Algorithm) -> Engine:
    config, device = context.config, context.device
    device.allow_tf32(False)  # too coarse for the probe that runs as a model loads
    with _advising(config):
        engine = load_target("engine._target_", config.engine._target_)(
            config, device, context.peers, algorithm.roles()
        )
    context.release()
    device.allow_tf32(config.train.tf32)
    return engine


@contextlib.contextmanager
def _advising(config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"Out of memory under engine={config.engine.name} ({brief(error)}). Try {memory.remedies(config)}."
        ) from error


@contextlib.contextmanager
def _saving_on_signals(peers: Peers) -> Iterator[None]:
    def ask(*_: object) -> None:
        peers.world.is_asked_to_stop = True

    before = {number: signal.signal(number, ask) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():  # a second signal must not undo an orderly end
            signal.signal(number, (lambda *_: None) if peers.world.is_asked_to_stop and peers.is_launched else handler)


def _settle_engine(context: Context, algorithm: Algorithm) -> dict[str, str]:
    """Returns the plan's line on memory, if there is an estimate."""
    config, world = context.config, context.peers.world
    if not (demand := algorithm.demand()):
        config.engine.name = config.engine.name.replace("auto", "ddp")
        return {}
    capacity = min(
        world.gather(config.hw.memory_gib * memory.GIB if config.hw.memory_gib else context.device.total_bytes())
    )
    precision = context.device.settle(config.train.precision)
    line, warning = memory.settle(
        memory.Load(config, *demand, world.size, precision, capacity, min(world.gather(context.device.host_bytes())))
    )
    if warning:
        log.warning(f"{warning} It needs {line}.")
    return {"memory": line}


def _require_loggers(config: Config) -> None:
    for name, is_on in vars(config.logger).items():
        if is_on and not importlib.util.find_spec(name):
            raise ConfigError(f"logger=[{name}] needs the package {name}. Install it, or choose other loggers.")


def _record(config: Config, path: Path, is_resumed: bool) -> None:
    now = to_dict(config)
    if is_resumed and path.exists() and (changes := list(_changes(yaml.safe_load(path.read_text()), now))):
        log.info(f"Changed since the last start: {', '.join(changes)}.")
    path.write_text(yaml.safe_dump(now, sort_keys=False))


def _changes(was: Any, now: Any, key: str = "") -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in (name for name in now if name in was):
            yield from _changes(was[name], now[name], f"{key}.{name}".lstrip("."))
    elif was != now:
        yield f"{key} {was} -> {now}"


def _length(settings: TrainConfig, rows: int | None) -> int:
    if settings.steps:
        return settings.steps
    if rows is None:
        raise ConfigError("The dataset has no length, so it has no epochs to count. Set train.steps.")
    return math.ceil(round((settings.epochs or 1) * rows / settings.batch_size, 6))


def _plan(
    context: Context,
    algorithm: Algorithm,
    engine: Engine,
    steps: int,
    resumed: int | None,
) -> dict[str, str]:
    config, optim = context.config, context.config.optim
    warmup = f", warm-up {optim.warmup:g}" if optim.warmup else ""
    return {
        "algorithm": config.algo.name,
        "devices": f"{context.peers.world.size} x {context.device.name}, {describe(config.engine)}, {engine.precision}",
        **algorithm.plan(),
        "learning rate": f"{optim.lr:g}, {optim.schedule}{warmup}, {optim.name}",
        "steps": f"{steps}" if resumed is None else f"{steps}, resuming after step {resumed}",
        "folder": str(context.folder),
    }


@contextlib.contextmanager
def _sinks(context: Context, steps: int, checkpoints: Checkpoints) -> Iterator[list[Sink]]:
    # The last step that the records are to keep.
    resumed = checkpoints.step and checkpoints.step - (checkpoints.unreported is not None)
    sinks: list[Sink] = []
    status = "failed"
    try:
        if context.peers.is_first:
            records = Records(context.folder, resumed)
            sinks += [records, Display(context.folder, steps, records.history), Report(context.folder)]
            if tensorboard := context.config.logger.tensorboard:
                from trainers.reporting.tensorboard import TensorBoard

                sinks.append(TensorBoard(Path(tensorboard.dir or context.folder / "tb").expanduser(), resumed))
            if context.config.logger.wandb:
                sinks.append(Wandb(context.config, context.folder))
        yield sinks
        status = "finished"
    except CannotLearn:
        status = "stopped"
        raise
    except (KeyboardInterrupt, Stop):
        status = "interrupted"
        raise
    finally:
        with (
            context.peers.busy(has_timeout=True),
            contextlib.suppress(*[OSError] * (status == "failed")),
        ):  # as on a full disk
            for sink in sinks:
                sink.close(status)
