# @package _global_
# The embedded task as a corpus, with the sizes of a run that takes a minute.
data:
  max_length: 64
train:
  steps: 100
optim:
  lr: ${if_equal:${model.path},'',3e-3,${algo.default_lr}}
