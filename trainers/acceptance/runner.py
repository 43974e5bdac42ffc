"""Runs the parts in turn, each in a process that may crash or hang, and keeps acceptance.json up to date."""

import contextlib
import dataclasses
import json
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from launchers import shell
from trainers.acceptance.outcome import FAILED, PASSED, SKIPPED, Outcome, log_file, outcome_file
from trainers.config.errors import RunError
from trainers.run import signals
from trainers.run.run_files import write_atomically


@dataclass(frozen=True)
class Part:
    """One process of the acceptance run."""

    name: str
    script: str  # For bash. It leaves an Outcome in the folder.
    folder: Path
    limit_seconds: float


def run_parts(parts: Sequence[Part], env: Mapping[str, str], path: Path, facts: Mapping[str, Any]) -> None:
    """Write the report to `path` after each part. If any has failed, raise RunError once all have run."""
    results: dict[str, dict[str, Any]] = {part.name: {"status": "not run"} for part in parts}

    def write(status: str) -> None:
        write_atomically(path, json.dumps({"status": status, **facts, "parts": results}, indent=2) + "\n")

    width = max(map(len, results))
    for part in parts:
        write("running")
        start = time.monotonic()
        try:
            outcome = _run_part(part, env)
        except KeyboardInterrupt:
            write("interrupted")
            raise
        seconds = round(time.monotonic() - start, 1)
        results[part.name] = dataclasses.asdict(outcome) | {"seconds": seconds, "log": str(log_file(part.folder))}
        print(f"{part.name:<{width}}  {outcome.status:<7}  {seconds:3.0f} s  {outcome.summary}", flush=True)

    def names_with(status: str) -> list[str]:
        return [name for name, result in results.items() if result["status"] == status]

    passed = names_with(PASSED)
    failed = names_with(FAILED)
    skipped = names_with(SKIPPED)
    write(FAILED if failed else PASSED)
    print(f"\n{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped. The report is {path}")
    for name in skipped:
        print(f"Skipped {name}: {results[name]['summary']}")
    for name in failed:
        print(f"Failed {name}: {results[name]['summary']}\n  Its log is {results[name]['log']}")
    if failed:
        raise RunError(f"The acceptance run has failed in: {', '.join(failed)}.")


def _run_part(part: Part, env: Mapping[str, str]) -> Outcome:
    part.folder.mkdir(parents=True, exist_ok=True)
    with log_file(part.folder).open("w") as log:
        process = subprocess.Popen(
            shell.BASH,
            env=env,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is then the runner's alone.
            preexec_fn=signals.die_with_parent,
        )
    try:
        process.communicate(part.script.encode(), timeout=part.limit_seconds)
    except subprocess.TimeoutExpired:
        return Outcome(FAILED, f"It had not ended after {part.limit_seconds:g} s, and was stopped.")
    finally:
        _kill_with_descendants(process)
    if process.returncode < 0:
        return Outcome(FAILED, f"Its process died ({signal.strsignal(-process.returncode)}).")
    if process.returncode or not outcome_file(part.folder).exists():
        last_line = log_file(part.folder).read_text(errors="replace").strip().rpartition("\n")[2]
        return Outcome(FAILED, f"Its process ended early, with status {process.returncode}. {last_line}".strip())
    return Outcome(**json.loads(outcome_file(part.folder).read_text()))


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Kill the process and all below it. A process group would not do, since torchrun's workers have their own."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
    psutil.wait_procs(descendants, timeout=5)  # The next part needs their devices' memory.
