# DeepSpeed shards the optimizer's state.
name: zero1
_target_: trainers.engines.zero.ZeroEngine
