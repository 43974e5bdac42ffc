"""A run's folder: one live run at a time, and no trace of one that never began."""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainers.config import run_files
from trainers.config.errors import ConfigError


def make_logs(folder: Path) -> Path:
    try:
        run_files.logs_dir(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return run_files.logs_dir(folder)


@contextlib.contextmanager
def claim(folder: Path, token: str = "") -> Iterator[None]:
    """Leaves `token` in the folder, by which other machines can tell whether they see the same one."""
    try:
        lock = (make_logs(folder) / "launcher.lock").open("a")
    except OSError as error:
        raise _unwritable(folder, error) from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ConfigError(f"Another run is using {folder}. Stop it, or choose another output_dir.") from None
        except OSError:
            pass  # some cluster file systems are mounted without locks
        try:
            _token_file(folder).write_text(token)
        except OSError as error:
            raise _unwritable(folder, error) from None
        yield


def is_shared(folder: Path, token: str) -> bool:
    try:
        return _token_file(folder).read_text() == token
    except OSError:
        return False


def close_summary(folder: Path, status: str) -> dict[str, Any]:
    """The run's summary. A first rank that was killed has left it `running`, and it then gets `status`."""
    path = folder / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    if summary.get("status") == "running":
        summary["status"] = status
        with contextlib.suppress(OSError):
            run_files.write_whole(path, json.dumps(summary, indent=2) + "\n")
    return summary


def discard(folder: Path) -> None:
    """For a folder that this job has made. If the run never began, a typo leaves nothing behind."""
    if not (folder / "config.yaml").exists():
        shutil.rmtree(folder, ignore_errors=True)


def _token_file(folder: Path) -> Path:
    return run_files.logs_dir(folder) / "launcher.id"


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.")
