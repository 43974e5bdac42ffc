"""Every config key, with its type and default. The files in conf/ choose among them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import MISSING


@dataclass
class AlgoConfig:
    name: str = MISSING  # as the plan and the folder call it
    kind: str = MISSING  # group, ppo, sft, pretrain or custom: which keys it reads
    _target_: str = MISSING  # a subclass of trainers.algorithms.base.Algorithm
    options: dict[str, Any] = field(default_factory=dict)  # the settings of an algorithm of your own
    default_lr: float = 1e-6  # of optim.lr
    policy_loss: str = "clip"  # `clip`, `cispo`, or FILE.py:NAME of f(log_probs, old_log_probs, advantages)
    entropy_coef: float = 0.0  # the weight of an entropy bonus; 0 is off
    clip_low: float = 0.2  # the ratio is clipped below at 1 minus this
    clip_high: float = 0.2  # and above at 1 plus this
    clip_dual: float = 3.0  # caps the ratio where the advantage is negative
    ratio: str = "token"  # or `sequence`: one ratio for a whole response
    kl_coef: float = 0.0  # 0 loads no reference model
    kl_estimator: str = "k3"  # of the KL term in the loss
    loss_aggregation: str = "token-mean"  # how tokens are weighted, over the whole mini-batch
    advantage: str | None = None  # FILE.py:NAME of f(rewards), which returns a group's advantages
    baseline: str = "mean"  # of the group, or `leave-one-out`
    scale_advantages: bool = True  # divide by the group's standard deviation
    dynamic_sampling: bool = False  # drop groups whose scores are all equal, and sample more
    max_sampling_rounds: int = 10  # batches of prompts that a step may look through
    max_empty_steps: int = 3  # this many in a row with no informative group stop the run
    # this many in a row stop the run, if every response was cut off and nothing can be learned from that; 0 is off
    max_cut_steps: int = 5
    overlong_buffer: int = 0  # tokens; 0 is off
    mask_truncated: bool = False  # responses that were cut off get no loss
    epochs_per_rollout: int = 1  # passes over a step's samples
    gamma: float = 1.0  # the discount for each token
    lam: float = 1.0  # GAE's lambda
    clip_value: float = 0.5  # how far a value may move in a step
    kl_target: float | None = None  # makes kl_coef adapt, towards this KL for each token
    kl_horizon: int = 10_000  # in samples; the longer, the slower it adapts
    critic_path: str | None = None  # by default the critic starts from the policy
    critic_lr: float | None = None  # by default 10 x optim.lr
    critic_warmup: int = 0  # steps in which only the critic learns


@dataclass
class HardwareConfig:
    vendor: str = MISSING  # cpu, cuda, rocm, dtk, ascend, or auto until a node has found out
    device: str = MISSING  # torch's name for it
    backend: str | None = None  # of torch's collectives
    devices: int | None = None  # per node
    micro_tokens: int = 0  # the default of train.micro_tokens on this hardware; 0 until hw=auto has found it
    # `auto` takes native kernels where they build and pass their check, else portable ones with a notice;
    # `native` stops rather than fall back; `portable` is plain torch
    kernels: str = "auto"
    # Sourced on each node before Python starts. Of a list within, the first that exists; null there allows none.
    setup_scripts: list[Any] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # variables for the workers
    network_env: dict[str, str] = field(default_factory=dict)  # added on more than one node
    interface: str | None = None  # the network interface between nodes; by default one that reaches the first
    timeout_minutes: float = 20.0  # how long a rank waits for others that show no progress
    masks: list[str] = field(default_factory=list)  # the variables that choose among a node's devices
    ports: list[str] = field(default_factory=list)  # variables ending in a port that no two jobs of a node may share
    preload: list[str] = field(default_factory=list)  # shared libraries, by name
    open_files: int | None = None  # the limit to raise that of the workers to
    typical_gib: float | None = None  # a device's memory, for a dry run to go by
    memory_gib: float | None = None  # what a run may use of it; by default all that the device has
    peak_tflops: float | None = None  # for MFU; by default a known device's, else what a large product reaches
    gres: str | None = None  # what Slurm calls such a device


@dataclass
class LauncherConfig:
    name: str = MISSING  # as `launcher=` calls it
    _target_: str = MISSING  # a subclass of launchers.base.Launcher
    python: str | None = None  # the workers' interpreter; by default the command's own
    port: int = 0  # of the rendezvous; 0 takes a free one
    max_restarts: int = 0  # from the last checkpoint, after a worker or a node has died or hung
    # to save and stop in, after SIGTERM or Ctrl-C; by default 120, and more for a large checkpoint
    grace_seconds: float | None = None
    hosts: list[str] = field(default_factory=list)  # ssh: each as [user@]host[:port]
    hostfile: str | None = None  # ssh: a host on each line, with `slots=N` if you like
    ssh_port: int | None = None  # ssh: for hosts that name none
    identity: str | None = None  # ssh: a private key's file
    ssh_config: str | None = None  # in place of ~/.ssh/config
    options: list[str] = field(default_factory=list)  # for ssh's -o, each as Name=value
    nodes: int | None = None  # slurm: by default one, or all of the allocation that the command runs in
    detach: bool = False  # slurm: submit the job, and do not follow it


@dataclass
class SlurmConfig:
    partition: str | None = None  # as sbatch has it
    account: str | None = None  # as sbatch has it
    qos: str | None = None  # as sbatch has it
    time: str | None = None  # as sbatch has it; quote it in YAML
    job_name: str | None = None  # by default the algorithm's
    gres: str | None = None  # for each node; by default hw.devices of hw.gres, and `none` asks for nothing
    cpus_per_task: int | None = None  # a node has one task; by default 4 for each accelerator, or 1 for each CPU rank
    mem: str | None = None  # for each node
    mem_per_cpu: str | None = None  # in place of slurm.mem
    requeue: bool = True  # save shortly before the time limit, and queue the job again
    directives: dict[str, str] = field(default_factory=dict)  # any other option of sbatch; `true` for a bare flag


@dataclass
class SweepConfig:
    metric: str | None = None  # ranks the jobs, at their last step; by default the held-out reward or loss
    goal: str | None = None  # maximize or minimize; the built-in metrics know theirs
    max_jobs: int | None = None  # side by side on this machine; by default all that fit, or at most 4 on CPUs


@dataclass
class EngineConfig:
    name: str = MISSING  # as `engine=` calls it
    _target_: str = MISSING  # a subclass of trainers.engines.base.Engine
    # auto: the keys that it may change before it turns to offload; one that you set is left as it is
    adjustable: list[str] = field(default_factory=list)
    offload: bool = False  # ZeRO: the optimizer, and under zero3 the weights too, are on the host
    deepspeed_json: str | None = None  # ZeRO: a DeepSpeed config file
    tp: int = 1  # mesh: ranks that share each layer
    pp: int = 1  # mesh: stages of the pipeline
    sp: bool = False  # mesh: between a layer's blocks, each of its ranks has a part of the tokens


@dataclass
class LoraConfig:
    rank: int = 0  # 0 is off
    alpha: float | None = None  # by default twice the rank
    targets: list[str] | None = None  # ends of layers' names; by default all linear layers but the head
    init: str | None = None  # an adapter to go on from: a PEFT folder, a hub id or a safetensors file
    trust_base: bool = False  # that adapter is for model.path, although it names another base
    train_embeddings: bool = False  # also train the whole head and embeddings
    merge: bool = False  # also export the merged model

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.init)


@dataclass
class ModelConfig:
    path: str = ""  # a hub id or a folder
    revision: str | None = None  # a branch, tag or commit of that hub id; by default the newest when the run begins
    shape: dict[str, Any] = field(default_factory=dict)  # with no path: the config of a model to train from scratch
    tokenizer: str | None = None  # a hub id, a folder or a tokenizer.model; by default the adapter's or the model's
    config: dict[str, Any] = field(default_factory=dict)  # overrides for the model's config.json
    resize_embeddings: bool = False  # add rows for the tokens that the tokenizer has and the model lacks
    trust_remote_code: bool = False  # run the code that a model's repository brings
    gradient_checkpointing: bool = False  # compute each layer again in the backward pass, to save memory
    lora: LoraConfig = field(default_factory=LoraConfig)
    quantize: str | None = None  # nf4, under LoRA
    module: dict[str, Any] = field(default_factory=dict)  # your own nn.Module: `_target_` and its arguments
    weights: str | None = None  # of that module: safetensors of its state dict, read a tensor at a time
    blocks: list[str] = field(default_factory=list)  # classes within it that a sharded engine gathers one at a time


@dataclass
class DataConfig:
    source: str = "custom"  # the kind of data, which `data=` sets
    repo: str | None = None  # of a hub data set
    subset: str | None = None  # of a hub data set
    train: Any = ""  # a file, folder, glob, hub id, split or Megatron prefix; or [weight,name,...]
    eval: Any = None  # likewise; `split` is the second share of data.split
    split: list[float] | None = None  # shares of each source to train on, to validate on and to leave
    shuffle: bool = True  # anew in each epoch, by the seed
    # tokens; SFT cuts rows to it, RL refuses longer prompts, and pretraining reads this many
    max_length: int | None = None
    # processes that tokenize, by default the node's free cores; or that load your own dataset, for each rank
    workers: int | None = None
    prompt_key: str | None = None  # by default `prompt` or `question`
    answer_key: str = "answer"  # the column with the right answer
    system_prompt: str | None = None  # for rows that have none of their own
    chat_template: str | None = None  # Jinja text or a file of it; `none` sends text as it is
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # further variables for the template
    drop_thinking: bool = False  # SFT trains on the assistant's answers without their thinking
    dataset: dict[str, Any] = field(default_factory=dict)  # your own Dataset: `_target_` and its arguments
    eval_dataset: dict[str, Any] = field(default_factory=dict)  # likewise, held out
    collator: dict[str, Any] = field(default_factory=dict)  # by default torch's

    @property
    def evaluates_on_train(self) -> bool:
        """Whether one source was named for both, as in a check that a model can overfit. Nothing is held out then."""
        return bool(self.eval) and self.eval == self.train


@dataclass
class RewardConfig:
    name: str = MISSING  # as `reward=` calls it
    function: str | None = None  # FILE.py:NAME or module:NAME
    url: str | None = None  # of an OpenRLHF reward server
    path: str | None = None  # of a sequence classifier
    label: str | None = None  # its class to reward, if it has several
    timeout_seconds: float = 60.0  # for one call, or with several in flight for the next answer
    concurrency: int = 256  # calls of a function that waits, or requests to a server, in flight at once on a rank
    retries: int = 4  # of a call that a server refuses or that loses its connection
    max_failed: float = 0.05  # the share of responses that the reward may fail on before the run is saved and stopped
    parts: dict[str, Any] = field(default_factory=dict)  # of a mix, by name; each has the keys of this block
    weight: float = 1.0  # of a part


@dataclass
class RolloutConfig:
    name: str = "builtin"  # as `rollout=` calls it
    _target_: str = MISSING  # a trainers.rollout.base.Sampler, built from the config and the device
    samples: int = 8  # per prompt
    max_new_tokens: int = 512  # of a response, an environment's replies included
    temperature: float = 1.0  # of sampling, and of the log-probs that are trained
    top_p: float = 1.0  # draw from the likeliest tokens that hold this much
    top_k: int | None = None  # draw from this many of the likeliest tokens
    environment: str | None = None  # FILE.py:NAME or module:NAME of a function that answers the model's turns
    max_turns: int = 4  # of the model, in one response
    max_reply_tokens: int = 256  # of each of the environment's replies
    tool_timeout_seconds: float = 60.0  # for one call of the environment
    dump: bool = False  # write every sample to rollouts/
    offload: bool = False  # the optimizer, critic and reference wait on the host while the actor samples
    max_sequences: int = 256  # decoded at once on one rank
    kv_tokens: int | None = None  # size of a rank's KV cache; by default from free memory
    importance_cap: float | None = None  # weighs a token by its probability here over the sampler's, up to this
    tp: int = 1  # vllm: ranks that share one copy of the model
    memory_share: float = 0.5  # vllm: of a device, for its weights and KV cache
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of vllm.LLM, or your own sampler's


@dataclass
class OptimConfig:
    name: str = MISSING  # as `optim=` calls it
    # the highest learning rate
    lr: float = "${algo.default_lr}"  # type: ignore[assignment]
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])  # Adam's
    eps: float = 1e-8  # Adam's
    weight_decay: float = 0.0  # on matrices, not on biases and norms
    max_grad_norm: float = 1.0  # 0 is off
    schedule: str = "constant"  # of the learning rate, by step
    warmup: float = 0.0  # steps, or a fraction of the run if below 1
    min_lr: float = 0.0  # that the schedule ends at


@dataclass
class TrainConfig:
    steps: int | None = None  # each is one batch: in RL, a rollout and its updates
    epochs: float | None = None  # beats a preset's steps; with neither, one epoch
    batch_size: int = 32  # rows or prompts per step, over all ranks
    mini_batch_size: int | None = None  # prompts per update; by default the whole batch
    # in one forward pass on a rank; it bounds memory, and never changes the result
    micro_tokens: int = "${hw.micro_tokens}"  # type: ignore[assignment]
    micro_rows: int = 8  # rows in one forward pass of your own module
    precision: str = "auto"  # to compute in, over fp32 masters; `auto` is bf16 where that is native
    tf32: bool = False  # allow TF32, or Ascend's HF32, in fp32 products
    max_skipped: int = 5  # updates in a row, skipped for memory or a gradient that is not finite, that stop the run


@dataclass
class EvalConfig:
    every: int = 0  # steps; 0 evaluates only before the first and after the last
    samples: int = 1  # responses to each held-out prompt
    temperature: float | None = None  # by default 0 for one sample, else rollout.temperature
    max_rows: int | None = None  # of the held-out data
    checkpoint: str | None = None  # for `evaluate`: a run's checkpoints/step-N


@dataclass
class CheckpointConfig:
    every: int = 50  # steps; 0 saves only after the last
    every_minutes: float | None = 30.0  # also after the first step that ends this long after the last save; null is off
    keep: int = 2  # how many of the newest stay
    best: str | None = None  # a held-out metric, such as eval/accuracy: the best model by it is kept in best/
    best_goal: str | None = None  # maximize or minimize; the built-in metrics know theirs


@dataclass
class TensorBoardConfig:
    dir: str | None = None  # by default tb/ in the run's folder


@dataclass
class LoggerConfig:
    tensorboard: TensorBoardConfig | None = None
    wandb: bool = False  # which `logger=[wandb]` sets


@dataclass
class WandbConfig:
    project: str | None = None  # by default WANDB_PROJECT, else hydra-trainers
    entity: str | None = None  # the user or team
    name: str | None = None  # by default that of the run's folder
    group: str | None = None  # in a sweep, by default that of the sweep's folder
    tags: list[str] = field(default_factory=list)  # of the run
    mode: str | None = None  # online or offline; by default WANDB_MODE, else online
    samples_every: int = 0  # steps between tables of prompts and responses; 0 uploads none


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
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)
    callbacks: list[str] = field(default_factory=list)  # FILE.py:NAME of classes that are told of the run's events
    command: str = "train"  # the command line's first word, such as `doctor`, sets it
    preview_rows: int = 3  # that `preview` shows
    dry_run: bool = False  # print what would be started, and start nothing
    seed: int = 0  # of the data's order, the samples and new weights
    output_dir: str | None = None  # by default a new folder under outputs/

    @property
    def folder(self) -> Path:
        """Once a launcher has settled it."""
        return Path(str(self.output_dir))
