"""Builds the algorithm and the engine that a config names."""

import contextlib
import logging
from collections.abc import Iterator, Mapping

from trainers import kernels
from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.config.errors import ConfigError, RunError, brief
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.data.sources.held_out import check_held_out
from trainers.devices import is_out_of_memory
from trainers.engines.base import Engine, Role
from trainers.planning import fit
from trainers.planning.layout import check_mesh, check_other_shapes

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_algorithm(context: Context, needs_weights: bool = True) -> Iterator[Algorithm]:
    """Give the algorithm, with its data checked. Weights are downloaded last, and none are loaded yet."""
    config = context.config
    log.info("Loading the data and the model...")
    with contextlib.ExitStack() as stack:
        with context.peers.busy():
            check_held_out(config, context.cache)
            algorithm = load_target("algo._target_", config.algo._target_)(context)
            stack.callback(algorithm.close)
            _refuse_unread_eval_keys(context)
            demand = algorithm.demand()
            if demand:
                shape, _ = demand
                check_mesh(config.engine, None, shape)
            check_other_shapes(config.engine, algorithm.other_shapes())
            if needs_weights:
                algorithm.fetch()
        yield algorithm


def _refuse_unread_eval_keys(context: Context) -> None:
    config = context.config
    for name in ("sets", "by", "reward", "pass_score"):
        if getattr(config.eval, name) not in (None, {}) and not context.has_read_sets:
            raise ConfigError(
                f"eval.{name} has no effect: {config.algo._target_} evaluates in its own way. Leave it out."
            )


def build_engine(context: Context, roles: Mapping[str, Role]) -> Engine:
    """Return the engine, with each role's model laid out and loaded."""
    config = context.config
    device = context.device
    device.allow_tf32(False)  # It is too coarse for the probe that runs as a model loads.
    if config.model.quantize and config.engine.shards_weights:
        context.model.leave_nf4_to_engine()
    with explaining_out_of_memory(config):
        kernels.start(config.hw.kernels, device.torch_device)
        engine = load_target("engine._target_", config.engine._target_)(config, device, context.peers, roles)
    context.release()
    device.allow_tf32(config.train.tf32)
    return engine


@contextlib.contextmanager
def explaining_out_of_memory(config: Config) -> Iterator[None]:
    """Turn a lack of memory into a message with its remedies, which is not retried as a crash would be."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = f"Out of memory under engine={config.engine.name} ({brief(error)})."
        raise RunError(f"{cause} Try {fit.remedies(config)}.") from error
