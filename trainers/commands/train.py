"""`train`: builds a run's parts, cheapest checks first, and hands them to the loop."""

import contextlib
import logging
import math
import signal
from collections.abc import Iterator, Mapping

import torch

from trainers import kernels
from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint.store import Checkpoints
from trainers.commands.build import advising, build_engine, open_algorithm
from trainers.config import fit, memory
from trainers.config.errors import ConfigError
from trainers.config.layout import check_mesh, describe
from trainers.config.schema import Config, TrainConfig
from trainers.devices import Device
from trainers.engines.base import Engine
from trainers.loop import Loop
from trainers.ranks.peers import Peers, Stop
from trainers.ranks.roster import Roster
from trainers.reporting.console import show_plan
from trainers.reporting.records import write_config
from trainers.reporting.sinks import open_sinks, require_loggers

log = logging.getLogger(__name__)


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    torch.manual_seed(config.seed)
    require_loggers(config)
    check_mesh(config.engine, peers.size, None)
    checkpoints = Checkpoints(config.folder, config, peers)
    context = Context(config, device, peers.data_parallel(config.engine.tp, config.engine.pp))
    with open_algorithm(context) as algorithm:
        checkpoints.confirm(algorithm.sources())
        peers.meet(config.hw.backend, device)
        steps, resumed = _length(config.train, algorithm.rows), checkpoints.step
        if resumed and resumed > steps:
            raise ConfigError(f"{config.folder} is at step {resumed}, past this run's {steps}. Raise train.steps.")
        estimate = _settle_engine(context, algorithm)
        with peers.busy():
            engine = build_engine(context, algorithm.roles())
            if (state := checkpoints.restore(engine)) is not None:
                algorithm.load_state(state)
        peers.wait()  # no rank has found a mistake, so the folder may change
        if peers.is_first:
            if resumed == steps:
                log.warning(f"This run has taken its {steps} steps, so nothing is trained. Raise train.steps to go on.")
            else:
                write_config(config, is_resumed=resumed is not None)
            show_plan({**_plan(context, algorithm, engine, steps, resumed), **estimate, **notes})
        with (
            contextlib.suppress(Stop),
            _saving_on_signals(peers.roster),
            open_sinks(config, device, peers, steps, checkpoints.reported_step) as sinks,
            advising(config),
        ):
            Loop(context, algorithm, engine, checkpoints, sinks, steps).run()


def _length(settings: TrainConfig, rows: int | None) -> int:
    if settings.steps:
        return settings.steps
    if rows is None:
        raise ConfigError("The dataset has no length, so it has no epochs to count. Set train.steps.")
    return math.ceil(round((settings.epochs or 1) * rows / settings.batch_size, 6))


def _settle_engine(context: Context, algorithm: Algorithm) -> dict[str, str]:
    """Returns the plan's lines on memory, if there is an estimate."""
    config, device, world = context.config, context.device, context.peers.world
    if not (demand := algorithm.demand()):
        fit.settle_unknown(config)
        return {}
    capacity = min(world.gather((config.hw.memory_gib or 0) * memory.GIB or device.total_bytes()))
    precision, host_capacity = device.settle(config.train.precision), min(world.gather(device.host_bytes()))
    lines, warning = fit.settle(memory.Load(config, *demand, world.size, precision, capacity, host_capacity))
    if warning:
        log.warning(f"{warning} It needs {lines['memory']}.")
    return lines


def _plan(context: Context, algorithm: Algorithm, engine: Engine, steps: int, resumed: int | None) -> dict[str, str]:
    config, optim = context.config, context.config.optim
    warmup = f", warm-up {optim.warmup:g}" if optim.warmup else ""
    return {
        "algorithm": config.algo.name,
        "devices": f"{context.peers.world.size} x {context.device.name}, {describe(config.engine)}, {engine.precision}",
        "kernels": kernels.describe(context.device.place),
        **algorithm.plan(),
        "learning rate": f"{optim.lr:g}, {optim.schedule}{warmup}, {optim.name}",
        "steps": f"{steps}" if resumed is None else f"{steps}, resuming after step {resumed}",
        "folder": str(config.folder),
    }


@contextlib.contextmanager
def _saving_on_signals(roster: Roster) -> Iterator[None]:
    def ask(*_: object) -> None:
        roster.is_asked_to_stop = True

    before = {number: signal.signal(number, ask) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        is_ending = roster.is_asked_to_stop and roster.store is not None  # a second signal must not cut that short
        for number, handler in before.items():
            signal.signal(number, (lambda *_: None) if is_ending else handler)
