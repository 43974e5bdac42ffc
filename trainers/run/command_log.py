"""logs/commands.log, read back: what a run's starts have typed, and in which folder."""

import re
import shlex
from pathlib import Path

from trainers.run import run_files

_TYPED_KEY = re.compile(r"\$?[+~]*(?P<key>[\w./-]+)=")  # `$` opens bash's quotes for text with escapes.
_HEADING = re.compile(r"# [\d-]+ [\d:]+, in (?P<folder>.+)")


def typed_keys(folder: Path) -> list[str]:
    """Return the keys, groups and flags of all the folder's commands."""
    try:
        commands = [shlex.split(line) for line in _lines(folder) if line.startswith("python ")]
    except ValueError:
        return []
    names: list[str] = []
    for command in commands:
        matches = map(_TYPED_KEY.match, command)
        names += [match["key"] for match in matches if match]
    return list(dict.fromkeys(names))


def last_workdir(folder: Path) -> Path | None:
    """Return the working folder of the last start, if the log has it."""
    headings = [match["folder"] for match in map(_HEADING.fullmatch, _lines(folder)) if match]
    try:
        (name,) = shlex.split(headings[-1])
    except (IndexError, ValueError):
        return None
    return Path(name)


def _lines(folder: Path) -> list[str]:
    try:
        return run_files.command_log(folder).read_text(errors="replace").split("\n")
    except OSError:
        return []
