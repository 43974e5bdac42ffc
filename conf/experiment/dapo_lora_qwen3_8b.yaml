# @package _global_
# DAPO from an SFT adapter. The policy and its frozen reference share one base.
defaults:
  - override /hw: cuda8
  - override /engine: ddp
  - override /model: qwen3_8b
  - override /data: gsm8k
  - override /algo: dapo
model:
  gradient_checkpointing: true
  lora:
    init: outputs/sft/final
algo:
  kl_coef: 0.001
rollout:
  max_new_tokens: 2048
optim:
  lr: 1.0e-5
