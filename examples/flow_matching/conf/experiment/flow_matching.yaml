# @package _global_
# python -m trainers --config-dir examples/flow_matching/conf experiment=flow_matching
defaults:
  - /model/module/network: small
  - /data/dataset: recorded
  - override /algo: custom
model:
  module:
    _target_: examples/flow_matching/policy.py:ActionHead
data:
  eval_dataset:
    _target_: examples/flow_matching/trajectories.py:Recorded
    size: 256
    seed: 1
  collator:
    _target_: examples/flow_matching/trajectories.py:collate
train:
  steps: 300
  batch_size: 64
  micro_rows: 32
optim:
  lr: 3.0e-3
  schedule: cosine
eval:
  every: 100
