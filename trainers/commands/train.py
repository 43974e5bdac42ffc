"""`train`: builds a run's parts, cheapest checks first, and hands them to the loop."""

import contextlib
import json
import logging
import signal
from collections.abc import Iterator, Mapping

import torch

from trainers import kernels
from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint.export import Export
from trainers.checkpoint.manager import Checkpoints
from trainers.commands.build import advising, build_engine, open_algorithm
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers, Stop
from trainers.engines.base import Engine
from trainers.loop import Loop
from trainers.optim.schedule import learning_rate
from trainers.planning import fit, memory
from trainers.planning.layout import check_mesh, describe
from trainers.reporting.console import show_plan
from trainers.reporting.records import keep_steps_taken_again, restrict_rows, show_changes, write_config
from trainers.reporting.sinks import open_sinks, require_loggers
from trainers.run import changes, run_folder
from trainers.run.run_files import write_atomically

log = logging.getLogger(__name__)


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    torch.manual_seed(config.seed)
    require_loggers(config)
    check_mesh(config.engine, peers.size, None)
    peers.run_on_main_process(lambda: run_folder.require_own(config.folder))
    checkpoints = Checkpoints(config.folder, config, peers)
    export, state = Export(config, checkpoints, peers), checkpoints.resumed_state()
    data_parallel = peers.data_parallel(config.engine.tp, config.engine.pp)
    context = Context(config, device, data_parallel, resumed_model=checkpoints.record.get("model"))
    with open_algorithm(context) as algorithm:
        checkpoints.model = context.model_record()
        checkpoints.confirm(algorithm.sources())
        peers.init_process_group(config.hw.backend, device)
        if state.step:
            algorithm.load_state(state.algorithm)
        steps = algorithm.last_step(state.step)
        if state.step >= steps:
            is_complete = state.unreported is None and export.is_current()
            _require_same_run(config, algorithm, checkpoints, steps, is_complete)
        estimate = _settle_engine(context, algorithm)
        with peers.busy():
            engine = build_engine(context, algorithm.roles())
            checkpoints.restore(engine)
        peers.barrier()  # no rank has found a mistake, so the folder may change
        if peers.is_main_process:
            _begin_folder(config, checkpoints, steps)
            show_plan({**_plan(context, algorithm, engine, steps, state.step), **estimate, **notes})
        with (
            contextlib.suppress(Stop),
            _saving_on_signals(peers.coordinator),
            open_sinks(config, device, peers, steps, state.reported_step, state.measure_changes) as sinks,
            advising(config),
        ):
            Loop(context, algorithm, engine, checkpoints, export, sinks, steps, state).run()


def _require_same_run(
    config: Config, algorithm: Algorithm, checkpoints: Checkpoints, steps: int, is_complete: bool
) -> None:
    """With no step to take, a new value would have no effect, and yet the folder would seem to be its result."""
    step, changed = checkpoints.step or 0, checkpoints.changed_keys
    end = algorithm.rows_in_run()
    has_fewer_epochs = end and (algorithm.rows_taken() or 0) > end and set(changed) & set(changes.LENGTH)
    if step > steps or has_fewer_epochs:
        key = "train.steps" if config.train.steps else "train.epochs"
        raise ConfigError(f"{config.folder} is at step {step}, past the end of this run. Raise {key}.")
    allowed = [*changes.LENGTH, "checkpoint", "model.lora.merge"]
    if not is_complete:  # The last evaluation or the export is still to come, and may have failed for one of these.
        allowed += ["eval", "reward", "data.eval", "data.eval_dataset", "rollout.environment"]
        allowed += [key for key in changed if key.endswith("._target_")]
    unused = [key for key in changed if not changes.is_among(key, allowed)]
    if unused:
        shown = changes.describe(unused, checkpoints.record["settings"], changes.settings(config))
        raise ConfigError(
            f"{config.folder} has taken its {step} steps, so these changes would have no effect: {shown}. Raise "
            "train.steps or train.epochs to go on with them, choose another output_dir, or use `evaluate` to score it."
        )


def _begin_folder(config: Config, checkpoints: Checkpoints, steps: int) -> None:
    folder, step = config.folder, checkpoints.step
    if step is None:
        run_folder.set_aside_results(folder)
    else:
        keep_steps_taken_again(folder, step)
    restrict_rows(config)
    if step == steps:
        log.warning(f"This run has taken its {steps} steps, so nothing is trained. Raise train.steps to go on.")
        if run_folder.stored_config(folder) and not checkpoints.changed_keys:
            return
    show_changes(config, checkpoints.changed_keys)
    write_config(config)
    if commits := checkpoints.model.get("commits"):
        write_atomically(folder / "commits.json", json.dumps(commits, indent=2) + "\n")


def _settle_engine(context: Context, algorithm: Algorithm) -> dict[str, str]:
    """Returns the plan's lines on memory, if there is an estimate."""
    config, device, world = context.config, context.device, context.peers.world
    if not (demand := algorithm.demand()):
        fit.choose_engine_without_estimate(config)
        return {}
    capacity = min(world.all_gather_object((config.hw.memory_gib or 0) * memory.GIB or device.total_bytes()))
    precision, host_capacity = (
        device.resolve_precision(config.train.precision),
        min(world.all_gather_object(device.host_bytes())),
    )
    lines, warning = fit.choose_engine(memory.Load(config, *demand, world.size, precision, capacity, host_capacity))
    if warning:
        log.warning(f"{warning} It needs {lines['memory']}.")
    return lines


def _plan(context: Context, algorithm: Algorithm, engine: Engine, steps: int, done: int) -> dict[str, str]:
    config, optim = context.config, context.config.optim
    warmup = f", warm-up {optim.warmup:g}" if optim.warmup else ""
    rate = f"{optim.lr:g}, {optim.schedule}{warmup}, {optim.name}"
    next_rate = learning_rate(optim, done + 1, steps) if 0 < done < steps else optim.lr
    if next_rate != optim.lr:
        rate = f"{next_rate:.3g} at step {done + 1}, on the schedule of {rate}"
    may_end_early = config.algo.dynamic_sampling and not config.train.steps
    length = f"up to {steps}, until the data ends" if may_end_early else str(steps)
    return {
        "algorithm": config.algo.name,
        "devices": f"{context.peers.world.size} x {context.device.name}, {describe(config.engine)}, {engine.precision}",
        "kernels": kernels.describe(context.device.torch_device),
        **algorithm.plan(),
        "learning rate": rate,
        "steps": f"{length}, resuming after step {done}" if done else length,
        "folder": str(config.folder),
    }


@contextlib.contextmanager
def _saving_on_signals(coordinator: StoreCoordinator) -> Iterator[None]:
    def ask(*_: object) -> None:
        coordinator.is_asked_to_stop = True

    before = {number: signal.signal(number, ask) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        is_ending = (
            coordinator.is_asked_to_stop and coordinator.store is not None
        )  # a second signal must not cut that short
        for number, handler in before.items():
            signal.signal(number, (lambda *_: None) if is_ending else handler)
