"""Every config key, with its type and default. The files in conf/ choose among them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class AlgoConfig:
    name: str = MISSING
    kind: str = MISSING  # group, ppo, sft or custom: which keys it reads
    _target_: str = MISSING  # a subclass of trainers.algorithms.base.Algorithm
    default_lr: float = 1e-6  # of optim.lr
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_dual: float = 3.0  # caps the ratio where the advantage is negative
    ratio: str = "token"  # or `sequence`: one ratio for a whole response
    kl_coef: float = 0.0  # 0 loads no reference model
    kl_estimator: str = "k3"
    loss_aggregation: str = "token-mean"
    baseline: str = "mean"  # of the group, or `leave-one-out`
    scale_advantages: bool = True  # divide by the group's standard deviation
    dynamic_sampling: bool = False
    max_sampling_rounds: int = 10
    max_empty_steps: int = 3  # this many in a row with no informative group stop the run
    overlong_buffer: int = 0  # tokens; 0 is off
    mask_truncated: bool = False
    epochs_per_rollout: int = 1
    gamma: float = 1.0
    lam: float = 1.0  # GAE's lambda
    clip_value: float = 0.5
    kl_target: float | None = None  # makes kl_coef adapt, towards this KL for each token
    kl_horizon: int = 10_000  # in samples; the longer, the slower it adapts
    critic_path: str | None = None  # by default the critic starts from the policy
    critic_lr: float | None = None  # by default 10 x optim.lr
    critic_warmup: int = 0  # steps in which only the critic learns


@dataclass
class HardwareConfig:
    device: str = MISSING
    backend: str | None = None
    devices: int | None = None  # per node
    micro_tokens: int = 0  # the default of train.micro_tokens on this hardware; 0 until hw=auto has found it
    env: dict[str, str] = field(default_factory=dict)
    timeout_minutes: float = 20.0  # how long a rank waits for others that show no progress


@dataclass
class LauncherConfig:
    _target_: str = MISSING  # a function that runs a launchers.job.Job to its end
    python: str | None = None  # the workers' interpreter; by default the command's own
    port: int = 0  # of the rendezvous; 0 takes a free one


@dataclass
class EngineConfig:
    name: str = MISSING
    _target_: str = MISSING  # a subclass of trainers.engines.base.Engine


@dataclass
class LoraConfig:
    rank: int = 0  # 0 is off
    alpha: float | None = None  # by default twice the rank
    targets: list[str] | None = None  # ends of layers' names; by default all linear layers but the head
    init: str | None = None  # an adapter to go on from: a PEFT folder, a hub id or a safetensors file
    merge: bool = False  # also export the merged model

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.init)


@dataclass
class ModelConfig:
    path: str = ""  # a hub id or a folder
    tokenizer: str | None = None  # by default the adapter's, else the model's own
    config: dict[str, Any] = field(default_factory=dict)  # overrides for the model's config.json
    trust_remote_code: bool = False
    gradient_checkpointing: bool = False
    lora: LoraConfig = field(default_factory=LoraConfig)
    quantize: str | None = None  # nf4, under LoRA
    module: dict[str, Any] = field(default_factory=dict)  # your own nn.Module: `_target_` and its arguments


@dataclass
class DataConfig:
    source: str = "custom"
    repo: str | None = None  # of a hub data set
    subset: str | None = None
    train: str = ""  # a file, or the name of a split
    eval: str | None = None
    shuffle: bool = True
    max_length: int | None = None  # tokens; SFT cuts rows to it, and RL refuses longer prompts
    workers: int = 0  # loader processes for each rank
    prompt_key: str | None = None  # by default `prompt` or `question`
    answer_key: str = "answer"
    chat_template: str | None = None  # Jinja text or a file of it; `none` sends text as it is
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    dataset: dict[str, Any] = field(default_factory=dict)  # your own Dataset: `_target_` and its arguments
    eval_dataset: dict[str, Any] = field(default_factory=dict)
    collator: dict[str, Any] = field(default_factory=dict)  # by default torch's


@dataclass
class RewardConfig:
    name: str = MISSING
    function: str | None = None  # FILE.py:NAME or module:NAME
    path: str | None = None  # of a sequence classifier
    label: str | None = None  # its class to reward, if it has several
    timeout_seconds: float = 60.0  # for the responses to one prompt
    parts: dict[str, Any] = field(default_factory=dict)  # of a mix, by name; each has the keys of this block
    weight: float = 1.0  # of a part


@dataclass
class RolloutConfig:
    _target_: str = MISSING  # a trainers.rollout.base.Sampler, built from the config and the device
    samples: int = 8  # per prompt
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    dump: bool = False
    max_sequences: int = 256  # decoded at once on one rank
    kv_tokens: int | None = None  # size of a rank's KV cache; by default from free memory


@dataclass
class OptimConfig:
    name: str = MISSING
    lr: float = "${algo.default_lr}"  # type: ignore[assignment]
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0  # on matrices, not on biases and norms
    max_grad_norm: float = 1.0  # 0 is off
    schedule: str = "constant"
    warmup: float = 0.0  # steps, or a fraction of the run if below 1
    min_lr: float = 0.0


@dataclass
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None  # beats a preset's steps; with neither, one epoch
    batch_size: int = 32  # rows or prompts per step, over all ranks
    mini_batch_size: int | None = None  # prompts per update; by default the whole batch
    micro_tokens: int = "${hw.micro_tokens}"  # type: ignore[assignment]
    micro_rows: int = 8  # rows in one forward pass of your own module
    precision: str = "auto"
    tf32: bool = False


@dataclass
class EvalConfig:
    every: int = 0  # steps; 0 evaluates only before the first and after the last
    samples: int = 1
    temperature: float | None = None  # by default 0 for one sample, else rollout.temperature
    max_rows: int | None = None


@dataclass
class CheckpointConfig:
    every: int = 50  # steps; 0 saves only after the last
    keep: int = 2


@dataclass
class TensorBoardConfig:
    dir: str | None = None  # by default tb/ in the run's folder


@dataclass
class LoggerConfig:
    tensorboard: TensorBoardConfig | None = None


@dataclass
class Config:
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    hw: HardwareConfig = field(default_factory=HardwareConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    seed: int = 0
    output_dir: str | None = None  # by default a new folder under outputs/
