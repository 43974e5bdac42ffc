"""logger=[wandb]. The client runs in a thread of its own, so that no outage of W&B holds up a step."""

import contextlib
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainers.config.compose import to_dict
from trainers.config.errors import brief
from trainers.config.schema import Config
from trainers.reporting.base import Example, Metrics, Sink

log = logging.getLogger(__name__)

CONNECT_SECONDS = 30
CLOSE_SECONDS = 60  # then the run ends, and `wandb sync` can send the rest
TABLE_ROWS = 400  # the newest; W&B stores each version of a table whole


class Wandb(Sink):
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._rows: list[list[Any]] = []
        self._table_step: int | None = None  # the step that has new rows to send
        self._run: Any = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._calls.put(self._open)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        every = self._config.wandb.samples_every
        if examples and every and (step % every == 0 or not self._rows):
            self._rows = [*self._rows, *([step, e.prompt, e.response, e.score] for e in examples)][-TABLE_ROWS:]
            self._table_step = step

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        rows = self._rows if self._table_step == step else None
        self._calls.put(lambda: self._log(step, dict(metrics), rows))

    def close(self, status: str) -> None:
        self._calls.put(lambda: self._run.finish(exit_code=int(status != "finished")))
        self._calls.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning(f"W&B has not taken all of the run. {self._advice()}")

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except Exception as error:  # whatever goes wrong there, training goes on
                log.warning(f"W&B fails with {brief(error)}. Training goes on, and metrics.jsonl has every step.")
                if self._run is None:
                    return

    def _open(self) -> None:
        import wandb

        own = self._config.wandb
        options: dict[str, Any] = {
            "id": self._id(),
            "dir": self._folder,
            "project": own.project or os.environ.get("WANDB_PROJECT") or "hydra-trainers",
            "name": own.name or os.environ.get("WANDB_NAME") or self._folder.name,
            "entity": own.entity,
            "group": own.group,
            "tags": own.tags or None,
            "config": to_dict(self._config),
            "settings": wandb.Settings(console="off", init_timeout=CONNECT_SECONDS),
        }
        mode: Any = own.mode or os.environ.get("WANDB_MODE") or "online"
        try:
            self._run = wandb.init(**options, mode=mode, resume="allow" if mode == "online" else None)
        except Exception as error:
            if mode != "online":
                raise
            log.warning(f"W&B cannot be reached ({brief(error)}), so this run is logged offline. {self._advice()}")
            with contextlib.suppress(Exception):
                wandb.teardown()
            self._run = wandb.init(**options, mode="offline")

    def _id(self) -> str:
        """Kept in the folder, so that a resume is the same run."""
        path = self._folder / "wandb" / "id"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(secrets.token_hex(6))
        return path.read_text()

    def _log(self, step: int, values: dict[str, Any], rows: list[list[Any]] | None) -> None:
        import wandb

        if rows:
            values["samples"] = wandb.Table(["step", "prompt", "response", "score"], rows)
        self._run.log(values, step=step, commit=True)  # W&B ignores a step that it has from before a resume

    def _advice(self) -> str:
        return f"To send it later, run `wandb sync` on the run folders in {self._folder / 'wandb'}."
