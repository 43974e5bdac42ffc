# @package _global_
# Llama 7B from scratch on eight DCUs. Give your corpus as data.train, and its tokenizer as model.tokenizer.
defaults:
  - override /hw: dtk8
  - override /engine: mesh
  - override /model: llama_7b
  - override /data: megatron
  - override /algo: pretrain
engine:
  tp: 2
  pp: 2
  sp: true
data:
  train: corpus/train
  max_length: 4096
optim:
  lr: 3.0e-4
  min_lr: 3.0e-5
  schedule: cosine
  betas: [0.9, 0.95]
  weight_decay: 0.1
train:
  batch_size: 60
  micro_tokens: 4096
  precision: bf16
