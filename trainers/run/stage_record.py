"""The checkpoint that `train.stage_from` names, and whether a later stage can go on from it."""

from pathlib import Path

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.run import checkpoint_record, identity, run_files
from trainers.run.checkpoint_record import DamagedCheckpoint, Record

# With rotary positions, these entries of a model's config shape no weight. A longer context needs new ones.
_POSITION_SETTINGS = ("max_position_embeddings", "rope_")
_MAPS = ("model.config", "model.shape")


def locate(config: Config) -> Path:
    """Return the checkpoint's folder. A run's folder stands for its newest."""
    path = Path(str(config.train.stage_from)).expanduser()
    steps = run_files.saved_steps(path)
    if steps:
        return run_files.checkpoint_dir(path, steps[-1])
    if not (path / "state.json").is_file():
        raise ConfigError(f"train.stage_from={path} is no checkpoint. Give a run's folder, or its checkpoints/step-N.")
    return path


def read(config: Config) -> Record:
    """Return the checkpoint's record, if it fits the config. No tensor is read."""
    try:
        record = checkpoint_record.read(locate(config))
        check(config, record)
    except DamagedCheckpoint as damage:
        raise damaged(config, damage) from None
    return record


def check(config: Config, record: Record) -> None:
    """Raise ConfigError unless the record is of pretraining, with the configured model and optimizer."""
    if record["settings"].get("algo.needs.rows") != "documents":
        raise ConfigError(
            f"train.stage_from={config.train.stage_from} is of algo={record['run']['algo.name']}, and not of "
            "pretraining. To start from that run's weights, give its final/ as model.path."
        )
    found = list(identity.differences(_lasting(record), _lasting(identity.of(config))))
    if found:
        raise mismatch(config, found)


def check_early(config: Config) -> None:
    """Compare where the command is typed. The earlier run may still be queued, or its files be out of sight."""
    if not config.train.stage_from or run_files.saved_steps(config.folder):
        return
    try:
        record = checkpoint_record.read(locate(config))
    except (ConfigError, DamagedCheckpoint):
        return
    check(config, identity.without_unseen_files(record, identity.of(config)))


def changed_positions(config: Config, record: Record) -> list[str]:
    """Return the keys that give the model other positions than the record's had."""
    values = identity.values(config)
    changed = []
    for key in _MAPS:
        before = record["run"].get(key, {})
        now = values[key]
        for name in before | now:
            if name.startswith(_POSITION_SETTINGS) and before.get(name) != now.get(name):
                changed.append(f"{key}.{name}")
    return changed


def mismatch(config: Config, found: list[str]) -> ConfigError:
    """Return the error for a checkpoint whose model or optimizer has these differences from the configured one."""
    return ConfigError(
        f"train.stage_from={config.train.stage_from} has another model or optimizer: {'; '.join(found)}. "
        "Give that run's keys. To take only its weights, give its final/ as model.path instead."
    )


def damaged(config: Config, damage: DamagedCheckpoint) -> ConfigError:
    return ConfigError(f"train.stage_from={config.train.stage_from} is damaged ({damage}). Give another checkpoint.")


def _lasting(record: Record) -> Record:
    """Return the record with only that part of a run's identity which a stage must keep."""
    run = {key: value for key, value in record["run"].items() if key.startswith(("model.", "optim."))}
    run.pop("model.tokenizer", None)  # A new blend may bring its own copy. The workers compare the vocabularies.
    for key in run.keys() & _MAPS:
        run[key] = {name: value for name, value in run[key].items() if not name.startswith(_POSITION_SETTINGS)}
    return record | {"run": run}
