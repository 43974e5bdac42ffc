"""What a start leaves in its folder before any result: its config, and the folders that will quote rows."""

import yaml

from trainers.config.blend import weighted_names
from trainers.config.eval_sets import named_sets
from trainers.config.files import files_of
from trainers.config.schema import Config
from trainers.config.secrets.permissions import restrict
from trainers.config.stored import to_dict
from trainers.run import run_files, run_folder
from trainers.run.run_files import write_atomically


def write_config(config: Config) -> None:
    """Write config.yaml. An earlier one that says something else is set aside."""
    path = config.folder / "config.yaml"
    text = yaml.safe_dump(to_dict(config), sort_keys=False)
    if path.exists() and path.read_bytes() != text.encode():
        run_folder.set_aside(config.folder, "config", [path])
    write_atomically(path, text)


def restrict_rows(config: Config) -> None:
    """Make the folders that quote rows no more readable than the data's files. The report follows logs/."""
    sources = []
    for data in (config.data, *named_sets(config)):
        if data.source == "file":
            for _, name in weighted_names(data, "train") + weighted_names(data, "eval"):
                sources += files_of(name)

    folders = ["logs"]
    if config.algo.needs.sampler and config.has_held_out:
        folders.append(run_files.HELD_OUT)
    if config.rollout.dump:
        folders.append(run_files.ROLLOUTS)
    if config.logger.wandb and config.wandb.samples_every:
        folders.append("wandb")
    for folder in folders:
        (config.folder / folder).mkdir(exist_ok=True)
        restrict(config.folder / folder, sources)
