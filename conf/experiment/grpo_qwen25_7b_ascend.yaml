# @package _global_
defaults:
  - override /hw: ascend16
  - override /engine: zero3
  - override /model: qwen25_7b
  - override /data: gsm8k
  - override /algo: grpo
model:
  gradient_checkpointing: true
rollout:
  max_new_tokens: 2048
