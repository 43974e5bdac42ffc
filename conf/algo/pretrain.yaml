# @package _global_
defaults:
  - override /model: llama_tiny
algo:
  name: pretrain
  needs: {rows: documents, trained: [actor]}
  _target_: trainers.algorithms.pretrain.Pretrain
  default_lr: 3.0e-4
  loss_aggregation: token-mean
