# @package _global_
# Full fine-tuning on four nodes of eight GPUs. For your own rows, add data=file data.train=FILE.
defaults:
  - override /hw: cuda8
  - override /launcher: slurm
  - override /engine: zero3
  - override /model: qwen3_8b
  - override /optim: adamw_8bit
  - override /data: gsm8k
  - override /algo: sft
  - override /logger: [wandb]
launcher:
  nodes: 4
slurm:
  cpus_per_task: 64
  mem_per_cpu: 8G
  time: "72:00:00"
model:
  gradient_checkpointing: true
data:
  max_length: 4096
  workers: 8
optim:
  lr: 1.0e-5
  warmup: 0.05
train:
  batch_size: 128
  precision: bf16
  tf32: true
checkpoint:
  every: 2000
  keep: 4
