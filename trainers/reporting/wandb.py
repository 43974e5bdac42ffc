"""The sink for logger=[wandb]."""

import contextlib
import logging
import os
import queue
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.errors import brief
from trainers.config.schema import Config
from trainers.config.secrets.redaction import shareable
from trainers.config.stored import to_dict
from trainers.reporting.base import Example, Metrics, Sink

log = logging.getLogger(__name__)

CONNECT_SECONDS = 30
CLOSE_SECONDS = 60  # Then the run ends, and `wandb sync` can send the rest.
TABLE_ROWS = 400  # Only the newest are kept, since W&B stores each version of a table whole.


class NameRule(NamedTuple):
    """What the client takes as a name. It refuses the whole run for any other."""

    max_length: int
    forbidden: str = ""  # the inside of a character class


PROJECT = NameRule(128, r"/\\#?%:")
RUN_ID = NameRule(64, r"/\\#?%:;,'\s")
TAG = NameRule(64)


class Wandb(Sink):
    """Logs to W&B. The client is called from a thread of its own, so that no outage holds up a step."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._names = _run_names(config, folder)
        self._run: Any = None
        self._table_rows: list[list[Any]] = []
        self._table_step: int | None = None  # the step that has new rows to send
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread.
        self._calls.put(self._init_run)
        self._thread = threading.Thread(target=self._serve_calls, daemon=True)
        self._thread.start()

    def samples(self, step: int, examples: Sequence[Example]) -> None:
        every = self._config.wandb.samples_every
        if not examples or not every:
            return
        if step % every == 0 or not self._table_rows:
            new_rows = [[step, example.prompt, example.response, example.score] for example in examples]
            self._table_rows = (self._table_rows + new_rows)[-TABLE_ROWS:]  # The thread may be reading the old list.
            self._table_step = step

    def step(self, step: int, metrics: Metrics, example: Example | None) -> None:
        table_rows = self._table_rows if self._table_step == step else None
        self._calls.put(lambda: self._log(step, dict(metrics), table_rows))

    def close(self, status: str) -> None:
        exit_code = 0 if status == "finished" else 1
        self._calls.put(lambda: self._run.finish(exit_code=exit_code))
        self._calls.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning(f"W&B has not taken all of the run. {self._sync_advice()}")

    def _serve_calls(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:  # Whatever goes wrong there, training goes on.
                log.warning(f"W&B fails with {brief(error)}. Training goes on, and metrics.jsonl has every step.")
                if self._run is None:
                    return

    def _init_run(self) -> None:
        import wandb

        # Its metadata has the command line and Slurm's variables, and its saved code has uncommitted recipes.
        privacy = {"x_disable_meta": True}
        if "WANDB_SAVE_CODE" not in os.environ:
            privacy["save_code"] = False
        options: dict[str, Any] = {
            **self._names,
            "id": self._run_id(),
            "dir": self._folder,
            "entity": self._config.wandb.entity,
            "resume": "allow",  # Offline too, where it tells `wandb sync` to add to the run.
            "config": shareable(to_dict(self._config)),
            "settings": wandb.Settings(console="off", init_timeout=CONNECT_SECONDS, **privacy),
        }
        mode: Any = self._config.wandb.mode or os.environ.get("WANDB_MODE") or "online"
        try:
            self._run = wandb.init(**options, mode=mode)
        except Exception as error:
            if mode != "online":
                raise
            log.warning(f"W&B cannot be reached ({brief(error)}), so this run is logged offline. {self._sync_advice()}")
            with contextlib.suppress(Exception):
                wandb.teardown()
            self._run = wandb.init(**options, mode="offline")
        # W&B's own counter cannot go back, so it is ahead of ours once a resume has taken steps again.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def _run_id(self) -> str:
        """Return the run's id, which is kept in the folder so that a resume is the same run."""
        path = self._folder / "wandb" / "id"
        if self._names["id"] or not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(self._names["id"] or secrets.token_hex(6))
        return path.read_text()

    def _log(self, step: int, values: dict[str, Any], table_rows: list[list[Any]] | None) -> None:
        import wandb

        if table_rows:
            values["samples"] = wandb.Table(["step", "prompt", "response", "score"], table_rows)
        self._run.log(values | {"step": step}, step=max(step, self._run.step), commit=True)

    def _sync_advice(self) -> str:
        return f"To send it later, run `wandb sync` on the run folders in {self._folder / 'wandb'}."


def _run_names(config: Config, folder: Path) -> dict[str, Any]:
    """Return the run's names as `wandb.init` takes them, from the config or else from W&B's variables."""
    settings = config.wandb
    project = _sanitize_variable("WANDB_PROJECT", PROJECT)
    run_id = _sanitize_variable("WANDB_RUN_ID", RUN_ID)
    _sanitize_variable("WANDB_TAGS", TAG)

    job_suffix = f"-{folder.name}"
    is_in_sweep = settings.group and folder.name.isdigit() and str(settings.name).endswith(job_suffix)
    if run_id and is_in_sweep:  # A sweep's jobs have one environment, and each needs an id of its own.
        run_id = run_id[: RUN_ID.max_length - len(job_suffix)] + job_suffix

    project = _sanitize("wandb.project", settings.project or project or "hydra-trainers", PROJECT)
    tags = [_sanitize("wandb.tags", tag, TAG) for tag in settings.tags if tag]
    return {
        "id": run_id,
        "project": project,
        "tags": tags or None,
        "name": _encodable(settings.name or os.environ.get("WANDB_NAME") or folder.name),
        "group": _encodable(settings.group) if settings.group else settings.group,
    }


def _sanitize_variable(variable: str, rule: NameRule) -> str:
    """Sanitize an environment variable in place, and return it. The client checks even one that is overridden."""
    value = os.environ.pop(variable, "")
    names = value.split(",") if rule is TAG else [value]
    sanitized = ",".join(_sanitize(variable, name, rule) for name in names if name)
    if sanitized:
        os.environ[variable] = sanitized
    return sanitized


def _sanitize(key: str, name: str, rule: NameRule) -> str:
    """Return the nearest name that the client takes, with a warning if that is another."""
    sanitized = _encodable(name)[: rule.max_length]
    if rule.forbidden:
        sanitized = re.sub(f"[{rule.forbidden}]", "-", sanitized)
    if sanitized != name:
        hint = " A team goes in wandb.entity." if rule is PROJECT and "/" in name else ""
        log.warning(f"W&B does not take `{name}` for {key}, so the run is logged with `{sanitized}`.{hint}")
    return sanitized


def _encodable(name: str) -> str:
    """Replace what UTF-8 cannot encode, as a folder's name may have."""
    return name.encode(errors="replace").decode()
