"""launcher=slurm: submit a batch script and follow it, or use the allocation that the command runs in."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from launchers import allocation, preview, sbatch, shell, slurm_controller
from launchers.base import Acquire, Launcher, Summary, interrupted
from launchers.job import Job
from launchers.node import folder, status
from trainers.config.errors import ConfigError, RunError
from trainers.run import run_files, run_folder
from trainers.run.disk import write_failure
from trainers.run.handoff import Failure

LONGEST_PAUSE = 30  # seconds between questions to the controller; the job's own files are read more often
NFS_SECONDS = 65  # for which a client may show a folder as it was
_BEYOND_LIMITS = re.compile(r"Partition(Config|\w+Limit)|PerJob|BadConstraints")  # reasons to wait


class Slurm(Launcher):
    has_queue = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._logs, settings = run_files.logs_dir(job.folder), job.config.launcher
        self._allocated = _allocated_nodes()
        self.nodes: int = settings.nodes or self._allocated or 1
        self._srun = allocation.srun(self.nodes)
        self._script = sbatch.script(job, self._srun)
        if job.config.hw.vendor == "auto" and not (job.config.slurm.gres or self._allocated):
            self.warnings.append("hw=auto asks Slurm for no devices. To ask, name a profile such as hw=cuda8.")
        if job.objects.payload and not self._allocated:
            raise ConfigError(
                "A queued Slurm job starts from files, and the functions passed to trainers.train are never stored. "
                "Run the script inside an allocation, or put them in a file and name each as FILE.py:NAME."
            )
        if self._allocated and not job.config.dry_run:
            if self.nodes > self._allocated:
                raise ConfigError(f"launcher.nodes={self.nodes}, and this allocation has {self._allocated}. Lower it.")
            if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
                raise ConfigError("Under srun, each task would start a run of its own. Run the command without srun.")
            if settings.detach:
                raise ConfigError("launcher.detach has no effect inside an allocation. Leave it out.")

    def preview(self) -> dict[str, str]:
        start = {"The batch script, job.sbatch. srun repeats its set-up on each node": self._script}
        if self._allocated:
            sent = shell.node_script(self.job, allocation.NODE_INDEX)
            start = {"Command, in this allocation": shell.join(self._srun), "Sent to each node by srun": sent}
        return start | preview.on_each_node(self.job, self.nodes)

    def run(self) -> Summary:
        if self._allocated:
            return allocation.run(self.job, self._srun, self.nodes, self.say)
        for warning in self.warnings:
            self.say(f"warning: {warning}")
        log = self.job.folder / sbatch.LOG
        lines = _tail(log, log.stat().st_size if log.exists() else 0)
        job_id = self._submit()
        self.say(f"Submitted Slurm job {job_id}. Its output goes to {log}")
        if self.job.config.launcher.detach:
            self.say(f"`squeue -j {job_id}` shows it, and `scancel {job_id}` has it save and stop.")
            return {"status": "queued"}
        try:
            return self._follow(job_id, lines)
        except KeyboardInterrupt:
            slurm_controller.call("scancel", job_id)
            status.close_from_outside(self.job.folder, "interrupted")  # if it was still waiting
            resume = f"output_dir={shell.quote(str(self.job.folder))}"
            raise KeyboardInterrupt(
                f"Slurm job {job_id} is cancelled. To go on, run the same command with {resume}"
            ) from None

    @classmethod
    def sweep_scheduler(cls, launchers: Sequence[Launcher]) -> Acquire:
        return super().sweep_scheduler(launchers) if _allocated_nodes() else lambda *_: None  # the queue decides

    def _submit(self) -> str:
        """A job that is refused leaves the folder as it was."""
        job = self.job
        if earlier := allocation.other_job(job):
            raise ConfigError(f"Slurm job {earlier} is using {job.folder}. Cancel it, or change output_dir.")
        job_file, script = self._logs / "job.json", job.folder / "job.sbatch"
        is_new, files = not job.folder.exists(), [job_file, script, job.folder / "summary.json"]
        with folder.claim(job.folder):
            before = {path: path.read_bytes() for path in files if path.is_file()}
            try:
                job_file.write_text(json.dumps(job.to_json()))
                script.write_bytes(os.fsencode(self._script))
            except OSError as error:
                raise write_failure(error) or RunError(f"Cannot write {error.filename}: {error.strerror}.") from None
            if run_files.saved_steps(job.folder):  # Any other summary is of a run that will be set aside.
                status.write(job.folder, "queued")
        try:
            job_id = self._call_sbatch(script)
        except ConfigError:
            for path in files:
                if path in before:
                    path.write_bytes(before[path])
                else:
                    path.unlink(missing_ok=True)
            if is_new:
                folder.discard(job.folder)
            raise
        run_files.write_whole(allocation.id_file(job), job_id)
        if script in before and before[script] != script.read_bytes():  # It may have been edited by hand.
            place = run_folder.unused(job.folder / run_folder.EARLIER / "script")
            place.mkdir(parents=True)
            (place / script.name).write_bytes(before[script])
        return job_id

    def _call_sbatch(self, script: Path) -> str:
        options = ["--parsable", *sbatch.options(self.job), script.name]
        answer = slurm_controller.call("sbatch", *options, cwd=script.parent, env=self.job.environment())
        if answer.returncode:
            cause = "; ".join(line.removeprefix("sbatch: error: ") for line in answer.stderr.splitlines())
            raise ConfigError(f"sbatch refuses the job: {cause.rstrip('.')}. {sbatch.request(self.job)}")
        return answer.stdout.split()[-1].partition(";")[0]

    def _follow(self, job_id: str, lines: Iterator[list[str]]) -> Summary:
        outcome, log = allocation.outcome_file(self.job, job_id), self.job.folder / sbatch.LOG
        errors: list[str] = []  # held back, to be told once, and last

        def relay() -> None:
            for line in next(lines):
                if shell.ERROR in line:
                    errors.append(line.partition(shell.ERROR)[2])
                else:
                    self.say(line)

        shown, pause, due = None, 1.0, 0.0
        while not _is_there(outcome):
            if interrupted.wait(0.2):
                raise KeyboardInterrupt
            relay()
            if time.monotonic() > due:
                if not (state := slurm_controller.state_of(job_id)):
                    deadline = time.monotonic() + (NFS_SECONDS if slurm_controller.has_completed(job_id) else 1)
                    while not _is_there(outcome) and time.monotonic() < deadline:
                        time.sleep(0.5)
                    break
                if state != shown and state.startswith("PENDING") and not state.endswith("None"):
                    reason = (shown := state).partition(" ")[2]
                    hint = f" It may never start. {sbatch.request(self.job)}" * bool(_BEYOND_LIMITS.search(reason))
                    self.say(f"Slurm job {job_id} is waiting: {reason}.{hint}")
                due, pause = time.monotonic() + (1 if errors else pause), min(1.5 * pause, LONGEST_PAUSE)
        relay()
        if outcome.exists():
            found = json.loads(outcome.read_text())
            if found["failure"]:
                raise Failure(**found["failure"]).error()
            return found["summary"]
        status.close_from_outside(self.job.folder, "failed")
        if errors:  # from the script, before Python started
            raise ConfigError(errors[0])
        if log.exists() and "No module named" in log.read_text(errors="replace")[-200:]:
            raise ConfigError(f"{self.job.python} lacks a module on the nodes. Install hydra-trainers for it.")
        cause = f"See {log}." if log.exists() else f"It wrote no log: check that the nodes share {self.job.folder}."
        raise RunError(f"Slurm job {job_id} has ended without a result. {cause}")


def _allocated_nodes() -> int | None:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if os.environ.get("SLURM_JOB_ID") else None


def _is_there(path: Path) -> bool:
    """By a listing, since NFS remembers that a name was missing."""
    return path.parent.is_dir() and path in path.parent.iterdir()


def _tail(path: Path, position: int) -> Iterator[list[str]]:
    """Each time, the whole lines that are new. The file is opened afresh, which NFS needs to show them."""
    while True:
        new = b""
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(position)
            new = file.read()
        whole = new[: new.rfind(b"\n") + 1]
        position += len(whole)
        yield whole.decode(errors="replace").splitlines()
