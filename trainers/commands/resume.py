"""How `train` takes up a folder that may already hold a run."""

import json
import logging
import math
import shutil
from pathlib import Path

from trainers.algorithms.base import Algorithm
from trainers.checkpoint.manager import CheckpointManager
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.secrets.permissions import restrict
from trainers.optim.schedule import learning_rate
from trainers.reporting.history import read_history
from trainers.reporting.resumes import report_resume
from trainers.run import changes, run_files, run_folder
from trainers.run.run_files import write_atomically
from trainers.run.start import restrict_rows, write_config

log = logging.getLogger(__name__)

# A start that takes no step may still change these.
_ALWAYS_CHANGEABLE = (*changes.LENGTH, "checkpoint.keep", "model.lora.merge")
# While the last evaluation or the export is still to come, it may have failed for one of these.
_CHANGEABLE_UNTIL_COMPLETE = (
    *("checkpoint", "eval", "reward", "data.eval", "data.eval_dataset"),
    *("rollout.tools", "rollout.environment", "rollout.agent"),
)


def refuse_idle_changes(
    config: Config, algorithm: Algorithm, checkpoints: CheckpointManager, total_steps: int, is_complete: bool
) -> None:
    """Raise ConfigError if a run with no step left has new settings, since the folder would pass for their result."""
    step = checkpoints.step or 0
    changed = checkpoints.changed_keys
    rows_in_run = algorithm.rows_in_run()
    has_new_length = any(key in changes.LENGTH for key in changed)
    is_past_last_row = rows_in_run is not None and (algorithm.rows_taken() or 0) > rows_in_run
    if step > total_steps or (has_new_length and is_past_last_row):
        key = config.train.length_key
        raise ConfigError(f"{config.folder} is at step {step}, past the end of this run. Raise {key}.")

    changeable = list(_ALWAYS_CHANGEABLE)
    if not is_complete:
        changeable += _CHANGEABLE_UNTIL_COMPLETE
        changeable += [key for key in changed if key.endswith("._target_")]
    idle = [key for key in changed if not changes.is_among(key, changeable)]
    if idle:
        shown = changes.describe(idle, checkpoints.record["settings"], changes.settings(config))
        raise ConfigError(
            f"{config.folder} has taken its {step} steps, so these changes would have no effect: {shown}. Raise "
            f"{config.train.length_key} to go on with them, choose another output_dir, or use `evaluate` to score it."
        )


def prepare_folder(config: Config, checkpoints: CheckpointManager, total_steps: int) -> None:
    """Set aside what this start would write over, and record its config. Only the first rank calls it."""
    folder = config.folder
    if checkpoints.step is None:
        run_folder.set_aside_results(folder)
    else:
        _keep_steps_taken_again(folder, checkpoints.step)
    restrict_rows(config)
    if checkpoints.step == total_steps:
        key = config.train.length_key
        log.warning(f"This run has taken its {total_steps} steps, so nothing is trained. Raise {key} to go on.")
        if run_folder.stored_config(folder) and not checkpoints.changed_keys:
            return
    if checkpoints.record:
        report_resume(config, checkpoints.record, checkpoints.changed_keys)
    if checkpoints.step and config.optim.schedule == "wsd" and "optim.lr" not in checkpoints.changed_keys:
        _warn_of_jump(config, checkpoints.step, total_steps)
    write_config(config)
    commits = checkpoints.model.get("commits")
    if commits:
        write_atomically(folder / "commits.json", json.dumps(commits, indent=2) + "\n")


def _keep_steps_taken_again(folder: Path, resumed: int) -> None:
    """Set aside what the last start recorded after the checkpoint of step `resumed`."""
    reached = max((int(row["step"]) for row in read_history(folder)), default=0)
    if reached <= resumed:
        return
    steps = range(resumed + 1, reached + 1)
    dumps = [run_files.responses_file(folder, kind, step) for kind in run_files.RESPONSE_FOLDERS for step in steps]
    archive = run_folder.set_aside(folder, f"steps-{resumed + 1}-{reached}", dumps)
    archive.mkdir(parents=True, exist_ok=True)
    for kind in run_files.RESPONSE_FOLDERS:
        if (archive / kind).exists():
            restrict(archive / kind, [folder / kind])
    shutil.copy(folder / "metrics.jsonl", archive)
    log.info(f"The last start reached step {reached}. Those after step {resumed} are taken again.")


def _warn_of_jump(config: Config, step: int, total_steps: int) -> None:
    """A new length is meant to leave `wsd`'s earlier steps as they were, which holds only in its stable phase."""
    taken_at = next((row.get("lr") for row in read_history(config.folder) if row["step"] == step), None)
    scheduled = learning_rate(config.optim, step, total_steps)
    if taken_at is not None and not math.isclose(taken_at, scheduled):
        log.warning(
            f"Step {step} had a learning rate of {taken_at:.3g}, and the new schedule gives it {scheduled:.3g}, so "
            "the rate jumps. To avoid that, go on from the stable phase, with optim.warmup and optim.decay in steps."
        )
