# DeepSpeed shards the optimizer's state and the gradients.
name: zero2
_target_: trainers.engines.zero.ZeroEngine
