"""A job in a Slurm allocation: one srun reaches all its nodes. The batch script runs this as a module."""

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


def srun(nodes: int, cpus: int | None = None) -> list[str]:
    return [
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"),
        f"--cpus-per-task={cpus}" if cpus else "--whole",
        *("--overlap", "--cpu-bind=none", "--export=ALL", "--input=all"),
        *shell.BASH,
    ]


def run(job: Job, argv: list[str], nodes: int, say: Callable[[str], None]) -> Summary:
    return Supervisor(
        job, [NodeCommand(argv, shell.node_script(job, NODE_INDEX), range(nodes))], say, is_remote=True
    ).run()


def id_file(job: Job) -> Path:
    return run_files.logs_dir(job.folder) / "slurm.id"


def other_job(job: Job) -> str | None:
    """The id of one that waits for the job's folder, or runs in it."""
    found = id_file(job).read_text() if id_file(job).exists() else None
    if not found or found == os.environ.get("SLURM_JOB_ID"):
        return None
    return found if slurm_controller.is_using(found, job.folder) else None


def outcome_file(job: Job, job_id: str) -> Path:
    """For the launcher that follows the job: it has a `summary` or a `failure`."""
    return run_files.logs_dir(job.folder) / f"slurm-{job_id}.json"


def main() -> None:
    interrupt_once_on(signal.SIGTERM)
    signal.signal(signal.SIGUSR1, lambda *_: interrupted.set())  # the warning of the time limit
    job = Job.from_json(json.loads(Path(sys.argv[1]).read_text()))
    with os.fdopen(int(sys.argv[2]), "rb") as unsourced:
        pairs = [entry.partition(b"=")[::2] for entry in unsourced.read().split(b"\0") if entry]
    os.environ.clear()
    os.environb.update(pairs)
    job_id = os.environ["SLURM_JOB_ID"]
    _delay_early_warning(job, job_id)
    # The script may have been submitted by hand, and even beside another job.
    if is_alone := not (folder.is_claimed(job.folder) or other_job(job)):
        run_files.write_whole(id_file(job), job_id)
    print(f"Slurm job {job_id} has started, at {time.strftime('%F %T')}.", flush=True)
    failure = summary = None
    saved = run_files.saved_steps(job.folder)[-1:]
    try:
        summary = run(job, sys.argv[3:], job.config.launcher.nodes or 1, lambda line: print(line.rstrip(), flush=True))
    except RunError as error:
        failure = Failure.of(error)
    except KeyboardInterrupt as interrupt:
        has_saved = run_files.saved_steps(job.folder)[-1:] != saved
        account = interrupt.saved if isinstance(interrupt, Interrupted) else ""
        cause = _requeue(job, has_saved, account) if interrupted.is_set() else "Slurm has stopped the job."
        failure = Failure.of(RunError(f"{cause} {interrupt}"))
        if not interrupted.is_set() and _is_requeued():  # as after preemption
            status.write(job.folder, "queued")
            print(f"Slurm has stopped the job, and queued it again. {account}", flush=True)
            return
    if failure:
        if is_alone:
            status.close_from_outside(job.folder, "failed")
        print("\n".join(shell.ERROR + line for line in failure.message.splitlines()), flush=True)
    path = outcome_file(job, job_id)
    if path.parent.exists():
        run_files.write_whole(path, json.dumps({"summary": summary, "failure": failure and asdict(failure)}))
    sys.exit(failure.exit_status if failure else 0)


def _delay_early_warning(job: Job, job_id: str) -> None:
    """Keep the time ourselves if the partition's limit is so short that Slurm's warning leaves none to train in."""
    if job.config.slurm.time or not job.config.slurm.requeue:
        return
    limit = sbatch.limit_seconds(slurm_controller.time_limit(job_id))
    if grace.seconds(job) + sbatch.REQUEUE_SECONDS > limit / 4:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        interrupted.clear()
        timer = threading.Timer(limit * 3 / 4, interrupted.set)
        timer.daemon = True
        timer.start()


def _requeue(job: Job, has_saved: bool, account: str) -> str:
    """Ends this process. If the job cannot be requeued, it returns why."""
    if not has_saved:  # it would go round for ever
        return "The time limit came before a new checkpoint. Raise slurm.time or launcher.grace_seconds."
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which is how Slurm answers
    print(f"The time limit is near, so the job is queued again. {account}", flush=True)
    answer = slurm_controller.call("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
    if answer.returncode == 0:
        status.write(job.folder, "queued")
        sys.exit(0)
    return f"Slurm does not requeue the job ({answer.stderr.strip()})."


def _is_requeued() -> bool:
    argv = ["squeue", "--noheader", "--Format=RestartCnt", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    count = slurm_controller.call(*argv).stdout.strip()
    return count.isdigit() and int(count) > int(os.environ.get("SLURM_RESTART_COUNT", 0))


if __name__ == "__main__":
    main()
