"""How long a run gets to save and stop in."""

import contextlib
import math

from launchers.job import Job
from trainers.config.keys import has_own_class
from trainers.planning.memory import ASSUMED_LORA_RANK
from trainers.planning.shape import find_shape
from trainers.run import run_files

MIN_SECONDS = 120
STEP_SECONDS = 60  # To finish a step's updates in, before the save begins.
BYTES_PER_SECOND = 100e6  # Without a shared folder one rank writes all of it, perhaps over gigabit Ethernet.
WEIGHT_BYTES = 4  # Weights are saved in fp32.


def seconds(job: Job, may_ask_hub: bool = False) -> float:
    """Return launcher.grace_seconds, or by default as long as a slow disk would need for the checkpoint."""
    if job.config.launcher.grace_seconds:
        return job.config.launcher.grace_seconds
    if job.config.command != "train":
        return MIN_SECONDS
    size = saved_bytes(job) or estimated_bytes(job, may_ask_hub)
    return max(MIN_SECONDS, STEP_SECONDS + size / BYTES_PER_SECOND)


def saved_bytes(job: Job) -> int:
    """Return the size of the run's newest checkpoint, or 0."""
    with contextlib.suppress(IndexError, OSError):
        newest = run_files.checkpoint_dir(job.folder, run_files.saved_steps(job.folder)[-1])
        return sum(path.stat().st_size for path in newest.rglob("*.safetensors"))
    return 0


def estimated_bytes(job: Job, may_ask_hub: bool = False) -> int:
    """Return a checkpoint's size by the model's shape, or 0 if that is not known."""
    config = job.config
    lora = config.model.lora
    shape = find_shape(config.model, may_ask_hub=False)
    if not shape and may_ask_hub:
        shape = find_shape(config.model, may_ask_hub=True)
    if not shape:
        return 0
    trained = shape.parameters
    if lora.is_on:
        trained = shape.adapter_parameters(lora.rank or ASSUMED_LORA_RANK)
        if lora.train_embeddings:
            trained += shape.both_tables_parameters
    state_bytes = math.ceil(config.optim.needs.state_bytes)
    frozen_roles = config.algo.frozen_roles if has_own_class(config.algo) else []  # A resume loads the built-in again.
    if lora.is_on:
        frozen_roles = [role for role in frozen_roles if role != "reference"]  # It is the actor's base.
    trained_bytes = len(config.algo.needs.trained) * trained * (WEIGHT_BYTES + state_bytes)
    return trained_bytes + len(frozen_roles) * shape.parameters * WEIGHT_BYTES
