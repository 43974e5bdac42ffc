"""A run's folder: one live run at a time, and no trace of one that never began."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from launchers import shell
from launchers.job import Job
from trainers.config.errors import ConfigError
from trainers.config.loading.arguments import key_of
from trainers.config.loading.words import plain
from trainers.run import changes, run_files, run_folder

_LOCK = "launcher.lock"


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
        lock = (make_logs(folder) / _LOCK).open("a")
    except OSError as error:
        raise _unwritable(folder, error) from None
    with lock:
        if not _take(lock):
            raise ConfigError(f"Another run is using {folder}. Stop it, or choose another output_dir.")
        try:
            _token_file(folder).write_text(token)
        except OSError as error:
            raise _unwritable(folder, error) from None
        yield


def is_claimed(folder: Path) -> bool:
    """By another process. One that has the lock must not ask, since closing the file would release it."""
    try:
        with (run_files.logs_dir(folder) / _LOCK).open("r+") as lock:
            return not _take(lock)
    except OSError:
        return False


def is_shared(folder: Path, token: str) -> bool:
    try:
        return _token_file(folder).read_text() == token
    except OSError:
        return False


def check(job: Job) -> None:
    """Raise ConfigError if the job would harm its folder, or take up its run with keys that were forgotten."""
    if job.config.command in ("train", "evaluate"):
        run_folder.require_own(job.folder)
        run_folder.refuse_inputs_within(job.folder, changes.settings(job.config))
    script = job.folder / "job.sbatch"
    if job.config.launcher.name == "slurm" and script.is_file() and b"launchers.allocation" not in script.read_bytes():
        raise ConfigError(f"{script} is not a run's, and this one would write over it. Choose another output_dir.")
    if job.config.command == "train":
        flags = [flag.partition("=")[0] for flag in job.flags]
        changes.refuse_forgotten(job.config, [*job.given, *flags])


def note_command(job: Job) -> None:
    """For whoever takes the run up again. It is checked first, since only this node may see the folder."""
    check(job)
    kept = [plain(word) for word in job.overrides if key_of(word).split(".")[0] not in ("output_dir", "sweep")]
    is_within = job.config.command == job.folder.name != "train"  # as other commands are, in the one they are given
    words = [*job.flags, *kept, f"output_dir={job.folder.parent if is_within else job.folder}"]
    text = f"# {time.strftime('%F %T')}, in {shell.quote(job.workdir)}\npython -m trainers {shell.join(words)}\n"
    make_logs(job.folder)
    with contextlib.suppress(OSError), run_files.command_log(job.folder).open("ab") as file:
        file.write(os.fsencode(text))


def discard(folder: Path) -> None:
    """For a folder that this job has made. If the run never began, a typo leaves nothing behind."""
    if (folder / "config.yaml").exists():
        return
    shutil.rmtree(run_files.logs_dir(folder), ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / "job.sbatch").unlink(missing_ok=True)
        folder.rmdir()  # unless something else has been put there since


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, (BlockingIOError, PermissionError))  # some file systems have no locks
    return True


def _token_file(folder: Path) -> Path:
    return run_files.logs_dir(folder) / "launcher.id"


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.")
