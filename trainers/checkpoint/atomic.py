"""Folders that appear and disappear whole, even if the process or its node dies."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from trainers.run import run_folder


def partial_of(folder: Path) -> Path:
    """Return the hidden name under which a folder is filled."""
    return folder.with_name(f".{folder.name}.partial")


@contextlib.contextmanager
def scratch_at(scratch: Path) -> Iterator[Path]:
    """Give an empty folder, and remove it afterwards. What a kill leaves of it is removed by the next call."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Give an empty folder to fill, which becomes `folder` if the block succeeds. It never replaces any content."""
    with scratch_at(partial_of(folder)) as partial:
        yield partial
        make_durable(partial)
        publish(partial, folder)


def publish(partial: Path, folder: Path) -> None:
    """Give a folder whose files are on the disk its name."""
    for path in (*filter(Path.is_dir, partial.iterdir()), partial):
        _flush(path)
    if folder.is_symlink() and not any(folder.glob("*")):
        folder.unlink()
    partial.rename(folder)
    _flush(folder.parent)


def move_into(partial: Path, folder: Path) -> None:
    """Move files that are on the disk into an empty folder. The weights go last, so that no half of a model loads."""
    for path in sorted(partial.iterdir(), key=lambda path: ".safetensors" in path.name):
        path.rename(folder / path.name)
    _flush(folder)


def make_durable(folder: Path) -> None:
    """Flush a new folder with all that is in it."""
    for path in (*folder.rglob("*"), folder):
        make_file_durable(path)


def make_file_durable(path: Path) -> None:
    """Flush a new file, and give tensors the mode of any other. safetensors makes them private."""
    is_own = not (path.is_symlink() or path.stat().st_nlink > 1)  # Otherwise it is the user's base model.
    if path.suffix == ".safetensors" and is_own:
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            path.chmod(path.parent.stat().st_mode & 0o666)
    _flush(path)


def files_in(folder: Path) -> list[str]:
    """Return the paths of a folder's files and links, relative to it."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(str(path.relative_to(folder)) for path in paths)


def remove(folder: Path, written: Collection[str], run: Path) -> None:
    """Delete a folder of the run. Of its files, those that the run has not `written` are set aside."""
    with removing(folder, written, run):
        pass


@contextlib.contextmanager
def removing(folder: Path, written: Collection[str], run: Path) -> Iterator[None]:
    """Do as `remove` does. The folder's name is free within the block, and the slow deletion comes after it."""
    if folder.is_symlink():  # The user has moved it elsewhere.
        folder.unlink()
        yield
        return
    others = [folder / name for name in files_in(folder) if name not in written]
    run_folder.set_aside(run, folder.name, others)
    # No half of it may ever be found under its name.
    hidden = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    folder.rename(hidden)
    yield
    shutil.rmtree(hidden, ignore_errors=True)


def _flush(path: Path) -> None:
    """Write through to the disk, so that a node's crash cannot leave a new name without its content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
