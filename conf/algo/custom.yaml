# @package _global_
# The loss is your own module's. See examples/flow_matching.
defaults:
  - override /model: custom
  - override /data: custom
algo:
  name: custom
  needs: {rows: custom, trained: [actor]}
  _target_: trainers.algorithms.custom.Custom
  default_lr: 1.0e-4
