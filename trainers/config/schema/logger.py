"""The `logger` and `wandb` blocks."""

from dataclasses import dataclass

from trainers.config.keys import NOT_NEGATIVE, Syntax, block, key, one_of


@dataclass
class TensorBoardConfig:
    dir: str | None = key(None, "The folder of the events. By default it is tb/ in the run's folder.")


@dataclass
class LoggerConfig:
    tensorboard: TensorBoardConfig | None = block(None, "`logger=[tensorboard]` turns this block on.")
    wandb: bool = key(False, "`logger=[wandb]` sets this.")


@dataclass
class WandbConfig:
    project: str | None = key(
        None, "The project. By default it is WANDB_PROJECT, or else hydra-trainers.", syntax=Syntax.TEXT
    )
    entity: str | None = key(None, "The user or team that owns the run.", syntax=Syntax.TEXT)
    name: str | None = key(None, "The run's name. By default it is that of its folder.", syntax=Syntax.TEXT)
    group: str | None = key(
        None, "The run's group. In a sweep, it is by default the name of the sweep's folder.", syntax=Syntax.TEXT
    )
    tags: list[str] = key([], "The run gets these tags.", syntax=Syntax.TEXT_LIST)
    mode: str | None = key(
        None, "The client's mode. By default it is WANDB_MODE, or else online.", valid=one_of("online", "offline")
    )
    samples_every: int = key(
        0, "Upload a table of prompts and responses every this many steps. 0 uploads none.", valid=NOT_NEGATIVE
    )
