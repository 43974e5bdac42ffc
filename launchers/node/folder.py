"""Guards a run's folder: it has one live run at a time, and no trace of one that never began."""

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
from trainers.config.loading.grammar import key_of
from trainers.config.loading.override_text import plain
from trainers.run import changes, forgotten_keys, run_files, run_folder

_LOCK = "launcher.lock"


def make_logs(folder: Path) -> Path:
    """Make the run's folder of logs, and return it."""
    try:
        run_files.logs_dir(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return run_files.logs_dir(folder)


@contextlib.contextmanager
def claim(folder: Path, token: str = "") -> Iterator[None]:
    """Lock the folder, and leave `token` in it, by which other machines can tell whether they see the same one."""
    try:
        lock = (make_logs(folder) / _LOCK).open("a")
    except OSError as error:
        raise _unwritable(folder, error) from None
    with lock:
        if not _try_lock(lock):
            raise ConfigError(f"Another run is using {folder}. Stop it, or choose another output_dir.")
        try:
            _token_file(folder).write_text(token)
        except OSError as error:
            raise _unwritable(folder, error) from None
        yield


def is_claimed(folder: Path) -> bool:
    """Return whether another process has the lock. One that has it must not ask: closing the file would release it."""
    try:
        with (run_files.logs_dir(folder) / _LOCK).open("r+") as lock:
            return not _try_lock(lock)
    except OSError:
        return False


def is_shared(folder: Path, token: str) -> bool:
    """Return whether this machine sees the very folder that was claimed with the token."""
    try:
        return _token_file(folder).read_text() == token
    except OSError:
        return False


def last_saved_step(folder: Path) -> int | None:
    """Return the step of the run's newest checkpoint, or None if it has none."""
    steps = run_files.saved_steps(folder)
    return steps[-1] if steps else None


def check(job: Job) -> None:
    """Raise ConfigError if the job would harm its folder, or take up its run with keys that were forgotten."""
    if job.config.command in ("train", "evaluate"):
        run_folder.require_own(job.folder)
        run_folder.refuse_inputs_within(job.folder, changes.settings(job.config))
    script = job.folder / "job.sbatch"
    if job.config.launcher.name == "slurm" and script.is_file() and b"launchers.allocation" not in script.read_bytes():
        raise ConfigError(f"{script} is not a run's, and this one would write over it. Choose another output_dir.")
    if job.config.command == "train" and not job.run:  # From a stored config, nothing is left out.
        flags = [flag.partition("=")[0] for flag in job.flags]
        forgotten_keys.refuse_forgotten(job.config, [*job.given, *flags])


def note_command(job: Job) -> None:
    """Append the command that resumes the job to its log of commands."""
    check(job)  # Again, since this node may be the only one that sees the folder.
    output_dir = job.folder
    if job.config.command != "train" and job.folder.name == job.config.command:
        output_dir = job.folder.parent  # Other commands work in a folder within the one that they are given.
    words = list(job.flags)
    left_out = ["output_dir", "sweep"]
    if job.run:
        words = ["resume" if job.config.command == "train" else job.config.command, job.run, *words]
        left_out.append("command")
    for override in job.overrides:
        block = key_of(override).split(".")[0]
        if block not in left_out:
            words.append(plain(override))
    words.append(f"output_dir={output_dir}")
    text = f"# {time.strftime('%F %T')}, in {shell.quote(job.workdir)}\npython -m trainers {shell.join(words)}\n"
    make_logs(job.folder)
    with contextlib.suppress(OSError), run_files.command_log(job.folder).open("ab") as file:
        file.write(os.fsencode(text))


def discard(folder: Path) -> None:
    """Remove a folder that this job has made, unless its run has begun, so that a typo leaves nothing behind."""
    if (folder / "config.yaml").exists():
        return
    shutil.rmtree(run_files.logs_dir(folder), ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / "job.sbatch").unlink(missing_ok=True)
        folder.rmdir()  # It fails if something else has been put there since.


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # Some file systems have no locks.
        return True
    return True


def _token_file(folder: Path) -> Path:
    return run_files.logs_dir(folder) / "launcher.id"


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.")
