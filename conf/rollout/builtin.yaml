_target_: trainers.rollout.builtin.BuiltinSampler
