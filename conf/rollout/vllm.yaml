# @package _global_
rollout:
  name: vllm
  _target_: trainers.rollout.vllm.VllmSampler
  importance_cap: 2.0
hw:
  env:
    PYTORCH_ALLOC_CONF: expandable_segments:False  # its sleep mode has an allocator that cannot have them
