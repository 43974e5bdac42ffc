"""Every config key, declared once, in a file for each block. The files in conf/ choose among their values."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainers.config.keys import (
    NOT_NEGATIVE,
    Condition,
    Effect,
    Key,
    Names,
    Notice,
    Rule,
    Syntax,
    block,
    declarations,
    has_target_form,
    key,
    one_of,
)
from trainers.config.schema.algo import AlgoConfig
from trainers.config.schema.data import DataConfig
from trainers.config.schema.engine import EngineConfig
from trainers.config.schema.export import ExportConfig
from trainers.config.schema.hardware import HardwareConfig
from trainers.config.schema.launcher import LauncherConfig, SlurmConfig, SweepConfig
from trainers.config.schema.logger import LoggerConfig, TensorBoardConfig, WandbConfig
from trainers.config.schema.model import LoraConfig, ModelConfig
from trainers.config.schema.needs import AlgoNeeds
from trainers.config.schema.optim import OptimConfig, OptimNeeds
from trainers.config.schema.reward import RewardConfig
from trainers.config.schema.rollout import RolloutConfig
from trainers.config.schema.train import CheckpointConfig, EvalConfig, TrainConfig

__all__ = [
    "COMMANDS",
    "KEYS",
    "AlgoConfig",
    "AlgoNeeds",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EngineConfig",
    "EvalConfig",
    "ExportConfig",
    "HardwareConfig",
    "LauncherConfig",
    "LoggerConfig",
    "LoraConfig",
    "ModelConfig",
    "OptimConfig",
    "OptimNeeds",
    "RewardConfig",
    "RolloutConfig",
    "SlurmConfig",
    "SweepConfig",
    "TensorBoardConfig",
    "TrainConfig",
    "WandbConfig",
    "find_key",
    "keys_with",
]

COMMANDS = ("train", "prepare", "doctor", "tokenize", "preview", "evaluate", "export")

# `data.eval=null` turns evaluation off on purpose, whatever its other keys say.
_EXPORTS = Condition("the `export` command", lambda config: config.command == "export")
_EVALUATES = Condition("data.eval", lambda config: config.has_held_out, waived_by="data.eval")
_NOT_SLURM = Notice("without launcher=slurm", lambda config: config.launcher.name in ("local", "ssh", "external"))
_NOT_WANDB = Notice("without logger=[wandb]", lambda config: not config.logger.wandb)


@dataclass
class Config:
    """A whole run's settings."""

    algo: AlgoConfig = block(AlgoConfig, "The algorithm.")
    hw: HardwareConfig = block(HardwareConfig, "A node's devices and their environment.", effect=Effect.PLACEMENT)
    launcher: LauncherConfig = block(LauncherConfig, "How the workers are started.", effect=Effect.PLACEMENT)
    engine: EngineConfig = block(EngineConfig, "How the parameters are placed on the ranks.", effect=Effect.PLACEMENT)
    model: ModelConfig = block(ModelConfig, "The model that is trained.", needs="language_model")
    data: DataConfig = block(DataConfig, "The rows, and how they become tokens.", needs="language_model")
    reward: RewardConfig = block(RewardConfig, "What scores a response.", needs="reward")
    rollout: RolloutConfig = block(RolloutConfig, "How responses are sampled.", needs="sampler")
    optim: OptimConfig = block(OptimConfig, "The optimizer and its schedule.")
    train: TrainConfig = block(TrainConfig, "The run's length, its batches and its precision.")
    eval: EvalConfig = block(EvalConfig, "Evaluation on the held-out data.", requires=_EVALUATES)
    checkpoint: CheckpointConfig = block(CheckpointConfig, "When the run is saved, and what is kept.")
    export: ExportConfig = block(ExportConfig, "What `export` writes.", requires=_EXPORTS, effect=Effect.PLACEMENT)
    logger: LoggerConfig = block(LoggerConfig, "Where the metrics go besides metrics.jsonl.", effect=Effect.PLACEMENT)
    slurm: SlurmConfig = block(SlurmConfig, "What a job asks of Slurm.", notice=_NOT_SLURM, effect=Effect.PLACEMENT)
    wandb: WandbConfig = block(WandbConfig, "The run in Weights & Biases.", notice=_NOT_WANDB, effect=Effect.PLACEMENT)
    sweep: SweepConfig = block(SweepConfig, "How the jobs of a sweep are run and ranked.", effect=Effect.PLACEMENT)
    callbacks: list[str] = key(
        [],
        "These classes are told of the run's events.",
        valid=Rule("a list of FILE.py:NAME or module:NAME", lambda targets: all(map(has_target_form, targets))),
        requires=Condition("the `train` command", lambda config: config.command == "train", only_if_typed=True),
        effect=Effect.PLACEMENT,
        syntax=Syntax.TEXT_LIST,
        names=Names.CODE,
    )
    command: str = key(
        "train",
        "The command line's first word, such as `doctor`, sets it.",
        valid=one_of(*COMMANDS),
        effect=Effect.PLACEMENT,
    )
    preview_rows: int = key(
        3,
        "`preview` shows this many rows.",
        valid=NOT_NEGATIVE,
        requires=Condition("the `preview` command", lambda config: config.command == "preview"),
    )
    dry_run: bool = key(
        False, "Print what would be started, and start nothing.", effect=Effect.PLACEMENT, is_common=True
    )
    seed: int = key(
        0,
        "It decides the data's order, the samples and new weights.",
        valid=NOT_NEGATIVE,
        effect=Effect.IDENTITY,
        is_common=True,
    )
    output_dir: str | None = key(
        None,
        "The run's folder. By default it is a new one under outputs/.",
        effect=Effect.PLACEMENT,
        syntax=Syntax.TEXT,
        is_common=True,
    )

    @property
    def has_held_out(self) -> bool:
        """Whether there is anything to evaluate on."""
        return bool(self.data.eval or self.data.eval_dataset or self.eval.sets)

    @property
    def folder(self) -> Path:
        """The run's folder, once `make_job` has chosen it."""
        return Path(str(self.output_dir))


KEYS: dict[str, Key] = {declared.name: declared for declared in declarations(Config)}  # the blocks too


def find_key(name: str) -> Key | None:
    """Return the declaration that covers a dotted name: its own, or that of the map or block that holds it."""
    name = re.sub(r"^reward\.parts\.[^.]+\.", "reward.", name)  # A mix's part has the keys of a reward.
    while name and name not in KEYS:
        name = name.rpartition(".")[0]
    return KEYS.get(name)


def keys_with(effect: Effect) -> tuple[str, ...]:
    """Return the names of the keys and blocks whose change has any of these effects."""
    return tuple(name for name, declared in KEYS.items() if declared.has_effect(effect))
