"""`train`: builds a run's parts, cheapest checks first, and hands them to the loop."""

import contextlib
import signal
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.callbacks import Callbacks
from trainers.checkpoint import tokenizer_record
from trainers.checkpoint.best import BestModel
from trainers.checkpoint.final import FinalModel
from trainers.checkpoint.manager import CheckpointManager
from trainers.checkpoint.stage import EarlierStage
from trainers.commands.build import build_engine, explaining_out_of_memory, open_algorithm
from trainers.commands.plan import choose_engine, plan_lines
from trainers.commands.resume import prepare_folder, refuse_idle_changes
from trainers.config.keys import has_own_class
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.coordinator import StoreCoordinator
from trainers.distributed.peers import Peers, Stop
from trainers.loop import Loop
from trainers.optim.choice import choose_optimizer
from trainers.optim.schedule import check_schedule
from trainers.planning.layout import check_mesh
from trainers.reporting.console import show_plan
from trainers.reporting.sinks import open_sinks, require_loggers
from trainers.run import checkpoint_record, run_folder


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """Train on this rank. Every rank makes the call."""
    torch.manual_seed(config.seed)
    require_loggers(config)
    check_mesh(config.engine, peers.size, None)
    choose_optimizer(config, device)  # It refuses bad options, before the data and the model are loaded.
    peers.run_on_main_process(lambda: run_folder.require_own(config.folder))
    with peers.busy():
        callbacks = Callbacks(config, config.callbacks if peers.is_main_process else [])

    checkpoints = CheckpointManager(config, peers)
    state = checkpoints.resumed_state()
    final = FinalModel(config, checkpoints, peers)
    best = BestModel(config, peers, checkpoints.identity) if config.checkpoint.best else None
    earlier = EarlierStage(config, peers) if config.train.stage_from and not state.step else None
    record = earlier.record if earlier else checkpoints.record

    data_parallel = peers.data_parallel(config.engine.tp, config.engine.pp)
    context = Context(config, device, data_parallel, resumed_model=record.get("model"))
    with open_algorithm(context) as algorithm:
        checkpoints.model = _model_record(context, algorithm)
        sources = algorithm.sources()
        checkpoints.check_sources(sources)
        if earlier:
            earlier.check_model(context.model, sources)
            algorithm.begin_stage(record["algorithm"])
        peers.init_process_group(config.hw.backend, device)
        if state.step:
            algorithm.load_state(state.algorithm)
            algorithm.load_arrays(checkpoints.resumed_arrays())
        total_steps = algorithm.last_step(state.step)
        if state.step >= total_steps:
            is_complete = state.unreported is None and final.is_current()
            refuse_idle_changes(config, algorithm, checkpoints, total_steps, is_complete)
        check_schedule(config.optim, total_steps)
        context.steps = (state.step, total_steps)

        memory_lines = choose_engine(context, algorithm)
        with peers.busy():
            engine = build_engine(context, algorithm.roles())
            (earlier or checkpoints).restore(engine)

        peers.barrier()
        disk_lines = checkpoints.plan(engine, total_steps)
        peers.barrier()  # No rank has found a mistake, so the folder may change.
        if peers.is_main_process:
            prepare_folder(config, checkpoints, total_steps)
            lines = plan_lines(context, algorithm, engine, best, state.step)
            if earlier:
                lines["stage from"] = str(earlier.path)
            show_plan({**lines, **memory_lines, **disk_lines, **notes})
        with (
            contextlib.suppress(Stop),
            _saving_on_signals(peers.coordinator),
            contextlib.closing(callbacks),
            open_sinks(
                config, device, peers, total_steps, state.reported_step, state.measure_changes, context.is_on_fast_path
            ) as sinks,
            explaining_out_of_memory(config),
        ):
            Loop(context, algorithm, engine, checkpoints, final, best, callbacks, sinks, total_steps, state).run()


def _model_record(context: Context, algorithm: Algorithm) -> dict[str, Any]:
    """Return what checkpoints keep of the model. For a plain language model, that is enough to export it."""
    record = context.model_record()
    if type(algorithm).writer is Algorithm.writer and not has_own_class(context.config.algo):
        record[checkpoint_record.TOKENIZER] = tokenizer_record.of(context.model)
    return record


@contextlib.contextmanager
def _saving_on_signals(coordinator: StoreCoordinator) -> Iterator[None]:
    """Within the block, SIGTERM and Ctrl-C ask all ranks to save and stop."""

    def ask_to_stop(*_: object) -> None:
        coordinator.is_asked_to_stop = True

    def ignore(*_: object) -> None:
        pass

    previous = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        # A worker that has saved is about to end, and a second signal must not cut that short.
        is_ending = coordinator.is_asked_to_stop and coordinator.store is not None
        for number, handler in previous.items():
            signal.signal(number, ignore if is_ending else handler)
