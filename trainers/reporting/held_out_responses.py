"""eval/step-N.jsonl: every response of an evaluation, one on each line."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainers.config.secrets.permissions import restrict
from trainers.run import run_folder

FOLDER = "eval"


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step}.jsonl"


def saved_steps(run: Path) -> set[int]:
    matches = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in (run / FOLDER).glob("step-*"))
    return {int(match[1]) for match in matches if match}


def write(run: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    """Write the file whole or not at all. One that an earlier start has left for this step is set aside."""
    path = path_of(run, step)
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            plain = json.loads(json.dumps(record), parse_constant=lambda _: None)  # JSON has no NaN, at any depth.
            file.write(json.dumps(plain, ensure_ascii=False) + "\n")
    if path.exists():
        place = run_folder.set_aside(run, FOLDER, [path])
        restrict(place, [path.parent])
    partial.replace(path)


def read(run: Path, step: int) -> Iterator[dict[str, Any]]:
    """Yield the records. This raises OSError or ValueError for a file that cannot be read."""
    with path_of(run, step).open("rb") as file:
        yield from map(json.loads, file)
