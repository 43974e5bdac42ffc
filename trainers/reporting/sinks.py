"""The sinks that a config asks for."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainers.config.errors import CannotLearn, ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers, Stop
from trainers.reporting.base import Sink
from trainers.reporting.display import Display
from trainers.reporting.history import comparable
from trainers.reporting.records import Records
from trainers.reporting.report import Report
from trainers.reporting.wandb import Wandb


def require_loggers(config: Config) -> None:
    """Refuse a logger whose package is not installed."""
    for name, is_on in vars(config.logger).items():
        if is_on and not importlib.util.find_spec(name):
            raise ConfigError(f"logger=[{name}] needs the package {name}. Install it, or choose other loggers.")


@contextlib.contextmanager
def open_sinks(
    config: Config,
    device: Device,
    peers: Peers,
    steps: int,
    resumed: int | None,
    measure_changes: Sequence[int],
    fast_path: bool = False,
) -> Iterator[list[Sink]]:
    """Yield the sinks, which only the first rank has, and close them with the status that the block ends in.

    `resumed` is the last step of an earlier start that they are to keep.
    """
    sinks: list[Sink] = []
    status = "failed"
    try:
        if peers.is_main_process:
            for sink in _make_sinks(config, device, steps, resumed, measure_changes, fast_path):
                sinks.append(sink)  # If a later one fails to open, this one is still closed.
        yield sinks
        status = "finished"
    except CannotLearn:
        status = "stopped"
        raise
    except (KeyboardInterrupt, Stop):
        status = "interrupted"
        raise
    finally:
        # On a full disk closing fails too, which must not hide the failure itself.
        ignored = [OSError] if status == "failed" else []
        with peers.busy(has_timeout=True), contextlib.suppress(*ignored):
            for sink in sinks:
                sink.close(status)


def _make_sinks(
    config: Config, device: Device, steps: int, resumed: int | None, measure_changes: Sequence[int], fast_path: bool
) -> Iterator[Sink]:
    records = Records(config.folder, resumed, device, measure_changes, fast_path)
    yield records
    history = comparable(records.history, measure_changes)
    is_held_out = not config.data.evaluates_on_train
    yield Display(config.folder, steps, history, resumed or 0, is_held_out, config.eval.sets)
    yield Report(config.folder, records.history, resumed)
    if config.logger.tensorboard:
        from trainers.reporting.tensorboard import TensorBoard

        folder = config.logger.tensorboard.dir or config.folder / "tb"
        yield TensorBoard(Path(folder).expanduser(), resumed)
    if config.logger.wandb:
        yield Wandb(config, config.folder)
