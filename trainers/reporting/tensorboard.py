"""The sink for logger=[tensorboard]."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from trainers.reporting.base import Example, Metrics, Sink


class TensorBoard(Sink):
    """Writes each metric as a scalar."""

    def __init__(self, folder: Path, resumed: int | None) -> None:
        first_step = 0 if resumed is None else resumed + 1
        # Purging hides the events that an earlier attempt wrote after the checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=first_step)

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, status: str) -> None:
        self._writer.close()
