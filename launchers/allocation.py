"""A job in a Slurm allocation, where one srun reaches all nodes.

The batch script runs `python -m launchers.allocation JOB_FILE ENVIRONMENT_FD SRUN...`. Scripts that wait in a queue
outlive an upgrade, so these arguments must stay as they are.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from launchers import sbatch, shell, slurm_controller
from launchers.base import Summary, interrupted
from launchers.control import grace
from launchers.control.supervisor import Interrupted, Supervisor
from launchers.control.transport import NodeCommand
from launchers.job import Job
from launchers.node import folder, status
from trainers.config.errors import RunError
from trainers.run import run_files
from trainers.run.handoff import Failure
from trainers.run.signals import interrupt_once_on

NODE_INDEX = '"$SLURM_PROCID"'


def srun(nodes: int) -> list[str]:
    """Return the command that starts one shell on each node, and gives all of them its standard input."""
    options = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--kill-on-bad-exit=1",
        "--whole",
        "--overlap",
        "--cpu-bind=none",
        "--export=ALL",
        "--input=all",
    ]
    return ["srun", *options, *shell.BASH]


def run(job: Job, srun_argv: list[str], nodes: int, say: Callable[[str], None]) -> Summary:
    """Run the job on the allocation that this process is in."""
    command = NodeCommand(srun_argv, shell.node_script(job, NODE_INDEX), range(nodes))
    return Supervisor(job, [command], say, is_remote=True).run()


def id_file(job: Job) -> Path:
    return run_files.logs_dir(job.folder) / "slurm.id"


def outcome_file(job: Job, job_id: str) -> Path:
    """Return where a Slurm job leaves its `summary` or its `failure`, for the launcher that follows it."""
    return run_files.logs_dir(job.folder) / f"slurm-{job_id}.json"


def other_job(job: Job) -> str | None:
    """Return the id of another Slurm job that is queued for the job's folder or runs in it, if there is one."""
    if not id_file(job).exists():
        return None
    job_id = id_file(job).read_text()
    if not job_id or job_id == os.environ.get("SLURM_JOB_ID"):
        return None
    return job_id if slurm_controller.is_using(job_id, job.folder) else None


def main() -> None:
    interrupt_once_on(signal.SIGTERM)
    signal.signal(signal.SIGUSR1, lambda *_: interrupted.set())  # It is Slurm's warning of the time limit.
    job_file, environment_fd, *srun_argv = sys.argv[1:]
    job = Job.from_json(json.loads(Path(job_file).read_text()))
    _restore_environment(int(environment_fd))
    job_id = os.environ["SLURM_JOB_ID"]
    _delay_early_warning(job, job_id)

    # The script may have been submitted by hand, and even beside another job.
    owns_folder = not folder.is_claimed(job.folder) and not other_job(job)
    if owns_folder:
        run_files.write_atomically(id_file(job), job_id)
    _say(f"Slurm job {job_id} has started, at {time.strftime('%F %T')}.")

    step_at_start = folder.last_saved_step(job.folder)
    try:
        summary = run(job, srun_argv, job.config.launcher.nodes or 1, _say)
    except RunError as error:
        failure = Failure.of(error)
    except KeyboardInterrupt as interrupt:
        has_saved = folder.last_saved_step(job.folder) != step_at_start
        saved = interrupt.saved if isinstance(interrupt, Interrupted) else ""
        if interrupted.is_set():
            cause = _requeue_at_time_limit(job_id, has_saved, saved)
        else:
            cause = _cause_of_stop(job_id, saved)
        if cause is None:
            status.write(job.folder, "queued")
            return
        failure = Failure.of(RunError(f"{cause} {interrupt}"))
    else:
        _write_outcome(job, job_id, {"summary": summary, "failure": None})
        return

    if owns_folder:
        status.close_from_outside(job.folder, "failed")
    print("\n".join(shell.ERROR + line for line in failure.message.splitlines()), flush=True)
    _write_outcome(job, job_id, {"summary": None, "failure": asdict(failure)})
    sys.exit(failure.exit_status)


def _say(line: str) -> None:
    print(line.rstrip(), flush=True)


def _restore_environment(descriptor: int) -> None:
    """Go back to the variables from before the set-up scripts, which each node will source itself."""
    with os.fdopen(descriptor, "rb") as file:
        entries = file.read().split(b"\0")
    os.environ.clear()
    for entry in entries:
        if entry:
            name, _, value = entry.partition(b"=")
            os.environb[name] = value


def _delay_early_warning(job: Job, job_id: str) -> None:
    """Keep the time ourselves if the partition's limit is so short that Slurm's warning leaves none to train in."""
    if job.config.slurm.time or not job.config.slurm.requeue:
        return
    limit = sbatch.limit_seconds(slurm_controller.time_limit(job_id))
    longest_warning = sbatch.MAX_WARNING_SHARE * limit
    if grace.seconds(job) + sbatch.REQUEUE_SECONDS > longest_warning:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        interrupted.clear()
        timer = threading.Timer(limit - longest_warning, interrupted.set)
        timer.daemon = True
        timer.start()


def _requeue_at_time_limit(job_id: str, has_saved: bool, saved: str) -> str | None:
    """Put the job back in the queue. Return why that cannot be done, or None if it is."""
    if not has_saved:  # It would go round for ever.
        return "The time limit came before a new checkpoint. Raise slurm.time or launcher.grace_seconds."
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm answers a requeue with it.
    print(f"The time limit is near, so the job is queued again. {saved}", flush=True)
    result = slurm_controller.call("scontrol", "requeue", job_id)
    if result.returncode:
        return f"Slurm does not requeue the job ({result.stderr.strip()})."
    return None


def _cause_of_stop(job_id: str, saved: str) -> str | None:
    """Return why the job has failed on a signal, or None if Slurm has queued it again, as after preemption."""
    if slurm_controller.restart_count(job_id) <= int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return "Slurm has stopped the job."
    print(f"Slurm has stopped the job, and queued it again. {saved}", flush=True)
    return None


def _write_outcome(job: Job, job_id: str, outcome: dict[str, object]) -> None:
    path = outcome_file(job, job_id)
    if path.parent.exists():  # The folder of a run that never began has been discarded.
        run_files.write_atomically(path, json.dumps(outcome))


if __name__ == "__main__":
    main()
