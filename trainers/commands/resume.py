"""How `train` takes up a folder that may already hold a run."""

import json
import logging
import math

from trainers.algorithms.base import Algorithm
from trainers.checkpoint.manager import CheckpointManager
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.optim.schedule import learning_rate
from trainers.reporting.history import read_history
from trainers.reporting.records import keep_steps_taken_again, report_resume, restrict_rows, write_config
from trainers.run import changes, run_folder
from trainers.run.run_files import write_atomically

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
        keep_steps_taken_again(folder, checkpoints.step)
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


def _warn_of_jump(config: Config, step: int, total_steps: int) -> None:
    """A new length is meant to leave `wsd`'s earlier steps as they were, which holds only in its stable phase."""
    taken_at = next((row.get("lr") for row in read_history(config.folder) if row["step"] == step), None)
    scheduled = learning_rate(config.optim, step, total_steps)
    if taken_at is not None and not math.isclose(taken_at, scheduled):
        log.warning(
            f"Step {step} had a learning rate of {taken_at:.3g}, and the new schedule gives it {scheduled:.3g}, so "
            "the rate jumps. To avoid that, go on from the stable phase, with optim.warmup and optim.decay in steps."
        )
