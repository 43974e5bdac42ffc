"""A fork: a new run's folder that begins as another run's was at one of its checkpoints.

It has that checkpoint and the history up to it, so it is resumed as any run is, and never reads the other again.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainers.config.errors import ConfigError
from trainers.config.secrets.permissions import restrict
from trainers.config.secrets.redaction import hide
from trainers.run import run_files
from trainers.run.saved_run import SavedRun

NOTE = "fork.json"


def origin(folder: Path) -> dict[str, Any]:
    """Return the `run` and the `step` that the folder was forked from. It is empty for any other folder."""
    try:
        return json.loads((folder / NOTE).read_bytes())
    except (OSError, ValueError):
        return {}


def exists(run: SavedRun, step: int | None, folder: Path) -> bool:
    """Return whether the folder is this very fork, or with no `step` any fork of the run."""
    found = origin(folder)
    return found.get("run") == str(run.folder) and step in (None, found.get("step"))


@contextlib.contextmanager
def starting(run: SavedRun, step: int, folder: Path, is_alone: bool) -> Iterator[None]:
    """Make the fork. If the block meets a mistake before the new run has begun, it is taken away again.

    Unless this process `is_alone`, others are making and using the same fork, so it stays.
    """
    is_own = _create(run, step, folder) and is_alone
    stored_config = (folder / "config.yaml").stat()
    try:
        yield
    except ConfigError:
        has_begun = not os.path.samestat(stored_config, (folder / "config.yaml").stat())
        if is_own and not has_begun and run_files.saved_steps(folder) == [step]:
            shutil.rmtree(folder)
        raise


def _create(run: SavedRun, step: int, folder: Path) -> bool:
    """Fill a hidden folder, and name it only when it is whole. Return False if another process has been faster."""
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        # It takes the place of any empty folder. Later, restricting it would reach the run's files through the links.
        restrict(partial, filter(Path.exists, [run.folder / "config.yaml", folder]))
        shutil.copytree(run.checkpoint(step), run_files.checkpoint_dir(partial, step), copy_function=_share)
        _copy_history(run.folder, step, partial)
        values, _ = hide(run.values | {"output_dir": str(folder)})
        (partial / "config.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
        (partial / NOTE).write_text(json.dumps({"run": str(run.folder), "step": step}, indent=2) + "\n")
        partial.rename(folder)
        return True
    except OSError as error:
        if not exists(run, step, folder):
            cause = error.strerror or error
            raise ConfigError(f"Cannot fork step {step} into {folder}: {cause}. Choose another output_dir.") from None
        return False
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _share(original: str, copy: str) -> None:
    """Link a file of tensors, which no run ever changes. Copy any other, and any that is on another file system."""
    if original.endswith(".safetensors"):
        with contextlib.suppress(OSError):
            os.link(original, copy)
            return
    shutil.copy(original, copy)


def _copy_history(run: Path, step: int, fork: Path) -> None:
    """Copy the commands, and the metrics, the resumes and the responses up to the step."""
    originals = [run / "commits.json", run_files.command_log(run)]
    for kind in run_files.RESPONSE_FOLDERS:
        steps = [saved for saved in run_files.steps_with_responses(run, kind) if saved <= step]
        originals += [run_files.responses_file(run, kind, saved) for saved in steps]
    for original in filter(Path.is_file, originals):
        copy = fork / original.relative_to(run)
        copy.parent.mkdir(mode=original.parent.stat().st_mode, exist_ok=True)
        shutil.copy(original, copy)

    with contextlib.suppress(FileNotFoundError):
        resumes = [resume for resume in json.loads((run / "resumes.json").read_bytes()) if resume["step"] < step]
        (fork / "resumes.json").write_text(json.dumps(resumes, indent=2) + "\n")

    metrics = run / "metrics.jsonl"
    if metrics.is_file():
        lines = metrics.read_bytes().splitlines(keepends=True)
        (fork / metrics.name).write_bytes(b"".join(line for line in lines if _is_up_to(step, line)))


def _is_up_to(step: int, line: bytes) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except ValueError:  # The run was killed within this line, or is writing it now.
        return False
