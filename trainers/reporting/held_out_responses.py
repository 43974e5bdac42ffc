"""eval/step-N.jsonl: every response of an evaluation, one on each line."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainers.config.secrets.permissions import restrict
from trainers.run import run_folder
from trainers.run.run_files import HELD_OUT, responses_file


def write(run: Path, step: int, records: Iterable[Mapping[str, Any]]) -> None:
    """Write the file whole or not at all. One that an earlier start has left for this step is set aside."""
    path = responses_file(run, HELD_OUT, step)
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            plain = json.loads(json.dumps(record), parse_constant=lambda _: None)  # JSON has no NaN, at any depth.
            file.write(json.dumps(plain, ensure_ascii=False) + "\n")
    if path.exists():
        place = run_folder.set_aside(run, HELD_OUT, [path])
        restrict(place, [path.parent])
    partial.replace(path)


def read(run: Path, step: int) -> Iterator[dict[str, Any]]:
    """Yield the records. This raises OSError or ValueError for a file that cannot be read."""
    with responses_file(run, HELD_OUT, step).open("rb") as file:
        yield from map(json.loads, file)
