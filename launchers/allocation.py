"""A job in a Slurm allocation: one srun reaches all its nodes. The batch script runs this as a module."""

import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from launchers import shell
from launchers.base import Summary
from launchers.crew import Crew
from launchers.job import Job
from launchers.link import Route
from trainers.config import handoff
from trainers.config.errors import RunError
from trainers.config.handoff import Failure

NODE_INDEX = '"$SLURM_PROCID"'


def srun(nodes: int, cpus: int | None = None) -> list[str]:
    return [
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"),
        f"--cpus-per-task={cpus}" if cpus else "--whole",
        *("--overlap", "--cpu-bind=none", "--export=ALL", "--input=all"),
        *shell.BASH,
    ]


def run(job: Job, argv: list[str], nodes: int, say: Callable[[str], None]) -> Summary:
    return Crew(job, [Route(argv, shell.node_script(job, NODE_INDEX), range(nodes))], say, is_remote=True).run()


def outcome_file(job: Job, job_id: str) -> Path:
    """For the launcher that follows the job: it has a `summary` or a `failure`."""
    return handoff.logs_dir(job.folder) / f"slurm-{job_id}.json"


def main() -> None:
    signal.signal(signal.SIGTERM, _interrupt_once)
    job = Job.from_json(json.loads(Path(sys.argv[1]).read_text()))
    with os.fdopen(int(sys.argv[2]), "rb") as unsourced:
        pairs = [entry.partition(b"=")[::2] for entry in unsourced.read().split(b"\0") if entry]
    os.environ.clear()
    os.environb.update(pairs)
    failure = summary = None
    try:
        summary = run(job, sys.argv[3:], job.config.launcher.nodes or 1, lambda line: print(line.rstrip(), flush=True))
    except RunError as error:
        failure = Failure.of(error)
    except KeyboardInterrupt as interrupt:
        failure = Failure.of(RunError(f"Slurm has stopped the job, as on scancel or at its time limit. {interrupt}"))
    if failure:
        print(f"{shell.ERROR}{failure.message}", flush=True)
    path = outcome_file(job, os.environ["SLURM_JOB_ID"])
    if path.parent.exists():
        path.with_suffix(".partial").write_text(
            json.dumps({"summary": summary, "failure": failure and asdict(failure)})
        )
        path.with_suffix(".partial").replace(path)
    sys.exit(failure.exit_status if failure else 0)


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # scancel sends two
    raise KeyboardInterrupt


if __name__ == "__main__":
    main()
