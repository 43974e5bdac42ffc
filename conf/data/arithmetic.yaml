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
  # The short responses and the high rate suit this one small model only. Any other gets the usual defaults.
  max_new_tokens: ${if_equal:${model.path},HuggingFaceTB/SmolLM2-135M-Instruct,24,512}
optim:
  lr: ${if_equal:${model.path},HuggingFaceTB/SmolLM2-135M-Instruct,3e-5,${algo.default_lr}}
