# DeepSpeed shards the optimizer's state, the gradients and the weights.
name: zero3
_target_: trainers.engines.zero.ZeroEngine
