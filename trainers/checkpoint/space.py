"""Whether the disk has room for a run's checkpoints and its export."""

import logging
import shutil

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.engines.base import StateSize
from trainers.run.run_files import checkpoint_dir, saved_steps

log = logging.getLogger(__name__)


def check_room(config: Config, size: StateSize, steps_taken: int, total_steps: int, is_untried: bool) -> None:
    """Raise ConfigError if not even the next checkpoint and the export fit, and warn if those that stay may not."""
    if steps_taken >= total_steps:
        return
    settings = config.checkpoint
    checkpoints = checkpoint_dir(config.folder, 0).parent  # It may be a link to another disk.
    folder = next(folder for folder in (checkpoints, *checkpoints.absolute().parents) if folder.exists())
    free: float = shutil.disk_usage(folder).free
    advice = "Make room, or choose another output_dir."
    existing = sum(not settings.keeps_for_good(step) for step in saved_steps(config.folder))
    if is_untried and existing > settings.keep:  # Those beyond it go at the first gradient, before the next save.
        free += (existing - settings.keep) * size.checkpoint
        existing = settings.keep
    # The export comes after the oldest checkpoint has gone.
    least = size.checkpoint + (0 if existing >= settings.keep else size.export)
    if free < least:
        raise ConfigError(
            f"A checkpoint takes {describe_bytes(size.checkpoint)} and final/ {describe_bytes(size.export)}, and the "
            f"disk of {checkpoints} has {describe_bytes(free)} free. {advice}"
        )

    saves = 1 + ((total_steps - 1) // settings.every - steps_taken // settings.every if settings.every else 0)
    if settings.every_minutes:  # The clock may call for one after any step.
        saves = total_steps - steps_taken
    at_once = min(existing + saves, settings.keep + 1)  # An old one goes only when the new one is whole.
    lasting = total_steps // settings.keep_every - steps_taken // settings.keep_every if settings.keep_every else 0
    most = (max(at_once - existing, 1) + lasting) * size.checkpoint + size.export
    advice = "Raise checkpoint.keep_every" if lasting else f"Lower checkpoint.keep={settings.keep}"
    if free < most:
        log.warning(
            f"The disk has {describe_bytes(free)} free, and this run may need {describe_bytes(most)}, for "
            f"{at_once + lasting} checkpoints at once and final/. {advice}, or make room."
        )


def describe_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"
