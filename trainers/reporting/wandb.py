"""logger=[wandb]. The client runs in a thread of its own, so that no outage of W&B holds up a step."""

import contextlib
import logging
import os
import queue
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainers.config.errors import brief
from trainers.config.schema import Config
from trainers.config.secrets.redaction import shareable
from trainers.config.stored import to_dict
from trainers.reporting.base import Example, Metrics, Sink

log = logging.getLogger(__name__)

CONNECT_SECONDS = 30
CLOSE_SECONDS = 60  # then the run ends, and `wandb sync` can send the rest
TABLE_ROWS = 400  # the newest; W&B stores each version of a table whole

# The client refuses the whole run for a name that is too long, or has one of these characters.
PROJECT = (128, r"/\\#?%:")
RUN_ID = (64, r"/\\#?%:;,'\s")
TAG = (64, "")


class Wandb(Sink):
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._rows: list[list[Any]] = []
        self._table_step: int | None = None  # the step that has new rows to send
        self._run: Any = None
        self._names = _names(config, folder)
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
        # Its metadata has the command line and Slurm's variables, and its saved code has uncommitted recipes.
        privacy = {"x_disable_meta": True} | ({} if "WANDB_SAVE_CODE" in os.environ else {"save_code": False})
        options: dict[str, Any] = {
            **self._names,
            "id": self._id(),
            "dir": self._folder,
            "entity": own.entity,
            "resume": "allow",  # Offline too, where it tells `wandb sync` to add to the run.
            "config": shareable(to_dict(self._config)),
            "settings": wandb.Settings(console="off", init_timeout=CONNECT_SECONDS, **privacy),
        }
        mode: Any = own.mode or os.environ.get("WANDB_MODE") or "online"
        try:
            self._run = wandb.init(**options, mode=mode)
        except Exception as error:
            if mode != "online":
                raise
            log.warning(f"W&B cannot be reached ({brief(error)}), so this run is logged offline. {self._advice()}")
            with contextlib.suppress(Exception):
                wandb.teardown()
            self._run = wandb.init(**options, mode="offline")
        # W&B's own counter cannot go back, so it is ahead of ours once a resume has taken steps again.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def _id(self) -> str:
        """Kept in the folder, so that a resume is the same run."""
        path = self._folder / "wandb" / "id"
        if self._names["id"] or not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(self._names["id"] or secrets.token_hex(6))
        return path.read_text()

    def _log(self, step: int, values: dict[str, Any], rows: list[list[Any]] | None) -> None:
        import wandb

        if rows:
            values["samples"] = wandb.Table(["step", "prompt", "response", "score"], rows)
        self._run.log(values | {"step": step}, step=max(step, self._run.step), commit=True)

    def _advice(self) -> str:
        return f"To send it later, run `wandb sync` on the run folders in {self._folder / 'wandb'}."


def _names(config: Config, folder: Path) -> dict[str, Any]:
    """Return the run's names as `wandb.init` takes them, from the config or else from W&B's variables."""
    own = config.wandb
    project = _variable("WANDB_PROJECT", PROJECT)
    run_id = _variable("WANDB_RUN_ID", RUN_ID)
    _variable("WANDB_TAGS", TAG)
    is_in_sweep = own.group and folder.name.isdigit() and str(own.name).endswith(f"-{folder.name}")
    if run_id and is_in_sweep:  # Its jobs have one environment.
        suffix = f"-{folder.name}"
        run_id = run_id[: RUN_ID[0] - len(suffix)] + suffix
    return {
        "id": run_id,
        "project": _mended("wandb.project", own.project or project or "hydra-trainers", PROJECT),
        "tags": [_mended("wandb.tags", tag, TAG) for tag in own.tags if tag] or None,
        "name": _encodable(own.name or os.environ.get("WANDB_NAME") or folder.name),
        "group": own.group and _encodable(own.group),
    }


def _variable(name: str, rule: tuple[int, str]) -> str:
    """Mend a variable in place and return it. The client checks even those that an argument replaces."""
    value = os.environ.pop(name, "")
    items = value.split(",") if name == "WANDB_TAGS" else [value]
    mended = ",".join(_mended(name, item, rule) for item in items if item)
    if mended:
        os.environ[name] = mended
    return mended


def _mended(key: str, name: str, rule: tuple[int, str]) -> str:
    longest, forbidden = rule
    mended = _encodable(name)[:longest]
    if forbidden:
        mended = re.sub(f"[{forbidden}]", "-", mended)
    if mended != name:
        hint = " A team goes in wandb.entity." if rule is PROJECT and "/" in name else ""
        log.warning(f"W&B does not take `{name}` for {key}, so the run is logged with `{mended}`.{hint}")
    return mended


def _encodable(name: str) -> str:
    """A folder's name need not be UTF-8."""
    return name.encode(errors="replace").decode()
