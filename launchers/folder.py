"""A run's folder: one live run at a time, and no trace of one that never began."""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launchers import shell
from launchers.job import Job
from trainers.config import run_files
from trainers.config.arguments import key_of, plain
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
    """The run's summary. It gets `status` if its first rank has not said how it ended, as when that was killed."""
    if _summary(folder).get("status") in ("queued", "running"):
        set_status(folder, status)
    return _summary(folder)


def set_status(folder: Path, status: str) -> None:
    """If an earlier start has left a summary."""
    if summary := _summary(folder):
        with contextlib.suppress(OSError):
            run_files.write_whole(folder / "summary.json", json.dumps(summary | {"status": status}, indent=2) + "\n")


def note_command(job: Job) -> None:
    """For whoever takes the run up again."""
    words = [plain(word) for word in job.words if key_of(word) != "output_dir"] + [f"output_dir={job.folder}"]
    text = f"# {time.strftime('%F %T')}, in {shell.quote(job.workdir)}\npython -m trainers {shell.join(words)}\n"
    with contextlib.suppress(OSError), (make_logs(job.folder) / "commands.log").open("ab") as file:
        file.write(os.fsencode(text))


@contextlib.contextmanager
def undoing(folder: Path, files: Sequence[Path]) -> Iterator[None]:
    """After a mistake in the block, those files are as they were, and a folder that was not there is gone."""
    is_new, before = not folder.exists(), {path: path.read_bytes() for path in files if path.is_file()}
    try:
        yield
    except ConfigError:
        if is_new:
            discard(folder)
        for path in (path for path in files if path.is_file()):
            if path not in before:
                path.unlink()
            elif path.read_bytes() != before[path]:
                path.write_bytes(before[path])
        raise


def discard(folder: Path) -> None:
    """For a folder that this job has made. If the run never began, a typo leaves nothing behind."""
    if not (folder / "config.yaml").exists():
        shutil.rmtree(folder, ignore_errors=True)


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _token_file(folder: Path) -> Path:
    return run_files.logs_dir(folder) / "launcher.id"


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.")
