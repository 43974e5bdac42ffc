device: cuda
backend: nccl
devices: 1
micro_tokens: 8192
env:
  NCCL_DEBUG: WARN
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
