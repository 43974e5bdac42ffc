"""What `train` decides and shows before its first step."""

import logging

from trainers import kernels
from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint.best import BestModel
from trainers.config.schema import OptimConfig
from trainers.engines.base import Engine
from trainers.optim.schedule import learning_rate, steps_before_decay
from trainers.planning import fit, layout, memory
from trainers.planning.run_setup import RunSetup

log = logging.getLogger(__name__)


def choose_engine(context: Context, algorithm: Algorithm) -> dict[str, str]:
    """Resolve engine=auto in the config. Return the plan's lines on memory, if there is an estimate."""
    config = context.config
    device = context.device
    world = context.peers.world
    demand = algorithm.demand()
    if not demand:
        fit.choose_engine_without_estimate(config)
        return {}

    shape, longest = demand
    device_bytes = config.hw.memory_gib * memory.GIB if config.hw.memory_gib else device.total_bytes()
    # All ranks go by the smallest device and host, and so choose alike.
    capacity = min(world.all_gather_object(device_bytes))
    host_capacity = min(world.all_gather_object(device.host_bytes()))
    precision = device.resolve_precision(config.train.precision)
    other_shapes = algorithm.other_shapes()
    setup = RunSetup(config, shape, longest, world.size, precision, capacity, host_capacity, other_shapes)
    lines, warning = fit.choose_engine(setup)
    if warning:
        log.warning(f"{warning} It needs {lines['memory']}.")
    return lines


def plan_lines(
    context: Context, algorithm: Algorithm, engine: Engine, best: BestModel | None, steps_taken: int
) -> dict[str, str]:
    """Return the lines that describe the run, by their labels."""
    config = context.config
    total_steps = algorithm.last_step(steps_taken)
    steps = str(total_steps)
    if config.algo.dynamic_sampling and not config.train.steps:
        steps = f"up to {total_steps}, until the data ends"
    if steps_taken:
        steps += f", resuming after step {steps_taken}"
    devices = f"{context.peers.world.size} x {context.device.name}"
    lines = {
        "algorithm": config.algo.name,
        "devices": f"{devices}, {layout.describe(config.engine)}, {engine.precision}",
        "kernels": kernels.describe(context.device.torch_device),
        **algorithm.plan(),
        "learning rate": _describe_rate(config.optim, steps_taken, total_steps),
        "steps": steps,
    }
    if config.train.stage_from:
        lines["stage from"] = config.train.stage_from
    if config.callbacks:
        lines["callbacks"] = ", ".join(target.rpartition(":")[2] for target in config.callbacks)
    if best:
        lines["best model"] = best.describe()
    return lines | {"folder": str(config.folder)}


def _describe_rate(optim: OptimConfig, steps_taken: int, total_steps: int) -> str:
    warmup = f", warm-up {optim.warmup:g}" if optim.warmup else ""
    decay = ""
    if optim.schedule == "wsd":
        decay = f", decay after step {steps_before_decay(optim, total_steps)}" if optim.decay else ", no decay"
    schedule = f"{optim.lr:g}, {optim.schedule}{warmup}{decay}, {optim._target_ or optim.name}"
    if not 0 < steps_taken < total_steps:
        return schedule
    next_rate = learning_rate(optim, steps_taken + 1, total_steps)
    if next_rate == optim.lr:
        return schedule
    return f"{next_rate:.3g} at step {steps_taken + 1}, on the schedule of {schedule}"
