# @package _global_
# Two nodes of 16 NPUs. A sampler's copy of this model is larger than one device, so vLLM splits it.
defaults:
  - override /hw: ascend16
  - override /launcher: slurm
  - override /engine: zero3
  - override /model: qwen25_32b
  - override /rollout: vllm
  - override /data: gsm8k
  - override /algo: ppo
launcher:
  nodes: 2
model:
  gradient_checkpointing: true
rollout:
  tp: 8
  offload: true
  max_new_tokens: 2048
train:
  micro_tokens: 4096
