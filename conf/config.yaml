# Keys, types and defaults are in trainers/config/schema/. A later entry overrides an earlier one.
defaults:
  - schema
  - _self_
  - hw: auto
  - launcher: local
  - engine: auto
  - model: smollm2_135m
  - rollout: builtin
  - optim: adamw
  - reward: auto
  - data: arithmetic
  - algo: dapo
  - optional preset: ${data}_${algo}
  - logger: [tensorboard]
  - experiment: null
  - optional site: file
  - override hydra/launcher: trainers
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

algo:
  kind: ${kind_of:${algo.needs}}

# `unset` marks a default. A value from any other file, or from the command line, replaces the mark, and engine=auto
# then leaves that key alone.
model:
  gradient_checkpointing: ${unset:false}
train:
  micro_tokens: ${unset:${hw.micro_tokens}}

hydra:
  # The launcher makes the run's folder, once the config is known to be valid.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${output_dir}}
