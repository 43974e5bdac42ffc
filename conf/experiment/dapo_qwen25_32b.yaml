# @package _global_
# The recipe of the DAPO paper (Yu et al. 2025), on its data. Its reward of +1 or -1 is 2 or 0 here,
# which gives the same advantages.
defaults:
  - override /hw: cuda8
  - override /launcher: slurm
  - override /engine: zero3
  - override /model: qwen25_32b
  - override /rollout: vllm
  - override /reward: mix
  - override /data: file
  - override /algo: dapo
launcher:
  nodes: 8
model:
  gradient_checkpointing: true
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  max_length: 2048
reward:
  parts:
    math:
      weight: 2
rollout:
  tp: 4
  samples: 16
  max_new_tokens: 20480
optim:
  lr: 1.0e-6
  warmup: 20
  weight_decay: 0.1
train:
  batch_size: 512
  mini_batch_size: 32
