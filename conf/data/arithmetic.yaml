# @package _global_
# The embedded task, with the sizes of a run that takes minutes on a laptop.
data:
  source: arithmetic
  train: train
  eval: test
train:
  steps: 16
  batch_size: 8
rollout:
  max_new_tokens: 24
optim:
  # The high rate suits this one small model only.
  lr: ${if_equal:${model.path},HuggingFaceTB/SmolLM2-135M-Instruct,3e-5,${algo.default_lr}}
