"""Opens the archives of what each release has stored, and compares a run with what that release reaches."""

import fnmatch
import json
import os
import shlex
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.compatibility import placeholders
from tests.support import runs

HERE = Path(__file__).parent
PROMISED = yaml.safe_load((HERE / "promised.yaml").read_text())
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in HERE.glob("*.tar.xz"))

# Other CPUs and kernels round differently, by about 1e-6. One step moves a weight by up to 1e-2.
TOLERANCE = 5e-5


def unpack(release, folder):
    """Lay the release's files out as if it had written them in `folder`, with this interpreter."""
    paths = {placeholders.WORK: str(folder), placeholders.PYTHON: sys.executable}
    quoted = {placeholder: shlex.quote(path) for placeholder, path in paths.items()}
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        for member in archive:
            is_shell = member.name.endswith(("job.sbatch", "commands.log"))
            content = archive.extractfile(member).read()
            content = placeholders.replace(member.name, content, quoted if is_shell else paths)
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def cases(pattern):
    """Return each release with each of its runs that has a file matching `*/pattern`, by the run's folder."""
    found = []
    for release in RELEASES:
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            names = fnmatch.filter(archive.getnames(), f"*/{pattern}")
        found += [(release, name.removesuffix(f"/{pattern}")) for name in sorted(names)]
    return found


def last_command(run):
    """Return the keys of a run's last start, which the manual tells its user to take from this log."""
    line = (run / "logs/commands.log").read_text().splitlines()[-1]
    return shlex.split(line.removeprefix("python -m trainers"))


def expected(name):
    """Return the `words`, `metrics` and `response_ids` of the release's own run, which nothing stopped."""
    return json.loads(Path("expected", name, "run.json").read_text())


def promised(row, kind):
    """Return the metrics of a step that are on the list, as `computed` or as `measured`."""
    patterns = PROMISED["metrics"][kind]
    return {name: row[name] for pattern in patterns for name in fnmatch.filter(row, pattern)}


def assert_ends_as_released(run, name):
    wanted = expected(name)
    assert runs.summary(run)["status"] == "finished"
    assert [[sample["response_ids"] for sample in step] for step in runs.rollouts(run)] == wanted["response_ids"]
    for row, wanted_row in zip(runs.metrics(run), wanted["metrics"], strict=True):
        computed = promised(wanted_row, "computed")
        assert {name: row.get(name) for name in computed} == pytest.approx(computed, rel=1e-3, abs=TOLERANCE)
        assert not promised(wanted_row, "measured").keys() - row.keys()
    weights = load_file(Path("expected", name, "weights.safetensors"))
    torch.testing.assert_close(runs.weights(run), weights, atol=TOLERANCE, rtol=0)


def assert_kept(run, stored_rows):
    """The stored steps still have their timings, so they were not taken again."""
    assert any("timing/all" in row for row in stored_rows)
    for row, stored_row in zip(runs.metrics(run), stored_rows, strict=False):
        assert promised(row, "measured") == promised(stored_row, "measured")


def missing_files(folder, kind):
    return [pattern for pattern in PROMISED["files"][kind] if not any(folder.glob(pattern))]


def with_programs(folder, **scripts):
    """Return a PATH on which each of the shell scripts stands in for the program of its name."""
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
