"""logs/examples.json: the responses that a report shows, kept so that another process can draw them too."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainers.reporting.base import Example
from trainers.run import run_files

Samples = Mapping[int, Sequence[Example]]  # by step


def store_samples(folder: Path, samples: Samples) -> None:
    path = _samples_file(folder)
    if samples or path.exists():  # That of an earlier run in this folder must go.
        plain = {step: [dataclasses.asdict(example) for example in examples] for step, examples in samples.items()}
        run_files.write_atomically(path, json.dumps(plain, default=str))


def stored_samples(folder: Path) -> dict[int, Sequence[Example]]:
    try:
        stored = json.loads(_samples_file(folder).read_bytes())
        return {int(step): [Example(**fields) for fields in examples] for step, examples in stored.items()}
    except (OSError, ValueError, TypeError):
        return {}


def _samples_file(folder: Path) -> Path:
    return run_files.logs_dir(folder) / "examples.json"
