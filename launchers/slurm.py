"""launcher=slurm: submit a batch script and follow it, or use the allocation that the command runs in."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from launchers import allocation, preview, sbatch, shell, slurm_controller
from launchers.base import Acquire, Launcher, Summary
from launchers.job import Job
from launchers.node import folder, status
from launchers.slurm_follower import SlurmFollower
from trainers.config.errors import ConfigError, RunError
from trainers.run import run_files, run_folder
from trainers.run.disk import write_failure


class Slurm(Launcher):
    """Runs a job on nodes that Slurm allocates."""

    has_queue = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._allocated_nodes = _allocated_nodes()
        self.nodes: int = job.config.launcher.nodes or self._allocated_nodes or 1
        self._srun = allocation.srun(self.nodes)
        self._script = sbatch.script(job, self._srun)
        if not self._allocated_nodes:
            self._check_submission()
        elif not job.config.dry_run:
            self._check_allocation(self._allocated_nodes)

    def preview(self) -> dict[str, str]:
        if self._allocated_nodes:
            sections = {
                "Command, in this allocation": shell.join(self._srun),
                "Sent to each node by srun": shell.node_script(self.job, allocation.NODE_INDEX),
            }
        else:
            sections = {"The batch script, job.sbatch. srun repeats its set-up on each node": self._script}
        return sections | preview.on_each_node(self.job, self.nodes)

    def run(self) -> Summary:
        if self._allocated_nodes:
            return allocation.run(self.job, self._srun, self.nodes, self.say)
        for warning in self.warnings:
            self.say(f"warning: {warning}")
        follower = SlurmFollower(self)
        job_id = self._submit()
        self.say(f"Submitted Slurm job {job_id}. Its output goes to {self.job.folder / sbatch.LOG}")
        if self.job.config.launcher.detach:
            self.say(f"`squeue -j {job_id}` shows it, and `scancel {job_id}` has it save and stop.")
            return {"status": "queued"}
        try:
            return follower.follow(job_id)
        except KeyboardInterrupt:
            slurm_controller.call("scancel", job_id)
            status.close_from_outside(self.job.folder, "interrupted")  # It may still have been in the queue.
            resume = f"output_dir={shell.quote(str(self.job.folder))}"
            raise KeyboardInterrupt(
                f"Slurm job {job_id} is cancelled. To go on, run the same command with {resume}"
            ) from None

    @classmethod
    def sweep_scheduler(cls, launchers: Sequence[Launcher]) -> Acquire:
        if _allocated_nodes():
            return super().sweep_scheduler(launchers)
        return lambda *_: None  # All are submitted at once, and the queue decides.

    def _check_submission(self) -> None:
        config = self.job.config
        if config.hw.vendor == "auto" and not config.slurm.gres:
            self.warnings.append("hw=auto asks Slurm for no devices. To ask, name a profile such as hw=cuda8.")
        if self.job.objects.payload:
            raise ConfigError(
                "A queued Slurm job starts from files, and the functions passed to trainers.train are never stored. "
                "Run the script inside an allocation, or put them in a file and name each as FILE.py:NAME."
            )

    def _check_allocation(self, allocated_nodes: int) -> None:
        if self.nodes > allocated_nodes:
            raise ConfigError(f"launcher.nodes={self.nodes}, and this allocation has {allocated_nodes}. Lower it.")
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise ConfigError("Under srun, each task would start a run of its own. Run the command without srun.")
        if self.job.config.launcher.detach:
            raise ConfigError("launcher.detach has no effect inside an allocation. Leave it out.")

    def _submit(self) -> str:
        """Write the job's files, submit it, and return its id. A job that is refused leaves the folder as it was."""
        job = self.job
        other_id = allocation.other_job(job)
        if other_id:
            raise ConfigError(f"Slurm job {other_id} is using {job.folder}. Cancel it, or change output_dir.")

        is_new_folder = not job.folder.exists()
        job_file = sbatch.job_file(job)
        script = job.folder / "job.sbatch"
        with folder.claim(job.folder):
            earlier = _read_files([job_file, script, job.folder / "summary.json"])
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
            _restore_files(earlier)
            if is_new_folder:
                folder.discard(job.folder)
            raise
        run_files.write_atomically(allocation.id_file(job), job_id)

        earlier_script = earlier[script]
        if earlier_script is not None and earlier_script != script.read_bytes():  # It may have been edited by hand.
            archive = run_folder.unused(job.folder / run_folder.EARLIER / "script")
            archive.mkdir(parents=True)
            (archive / script.name).write_bytes(earlier_script)
        return job_id

    def _call_sbatch(self, script: Path) -> str:
        arguments = ["--parsable", *sbatch.options(self.job), script.name]
        result = slurm_controller.call("sbatch", *arguments, cwd=script.parent, env=self.job.environment())
        if result.returncode:
            cause = "; ".join(line.removeprefix("sbatch: error: ") for line in result.stderr.splitlines())
            raise ConfigError(f"sbatch refuses the job: {cause.rstrip('.')}. {sbatch.describe_request(self.job)}")
        job_id, _, _cluster = result.stdout.split()[-1].partition(";")
        return job_id


def _allocated_nodes() -> int | None:
    """Return how many nodes the allocation has that this process is in, or None outside one."""
    if not os.environ.get("SLURM_JOB_ID"):
        return None
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def _read_files(paths: Sequence[Path]) -> dict[Path, bytes | None]:
    """Return each file's content, or None for one that is missing."""
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def _restore_files(contents: dict[Path, bytes | None]) -> None:
    for path, content in contents.items():
        if content is None:
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(content)
