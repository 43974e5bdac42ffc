"""The mark on a checkpoint whose weights may be ruined, since no gradient has shown them sound yet.

It is a file, so that it outlives a kill. A resume takes such a checkpoint, but deletes none before it until it has
seen a gradient.
"""

from pathlib import Path

from trainers.run.run_files import checkpoint_dir, saved_steps

MARK = "untried"


def mark(checkpoint: Path) -> None:
    (checkpoint / MARK).touch()


def clear(run: Path, up_to: int) -> None:
    """Take the marks off up to a step that is sound. Ruined weights never recover, so the earlier ones were too."""
    for step in saved_steps(run):
        if step <= up_to:
            (checkpoint_dir(run, step) / MARK).unlink(missing_ok=True)


def newest_sound_step(run: Path, up_to: int) -> int | None:
    sound = [step for step in saved_steps(run) if step <= up_to and not (checkpoint_dir(run, step) / MARK).exists()]
    return max(sound, default=None)
