# RCCL answers to NCCL's name and variables. Expandable segments stay off: they need ROCm 7, and can hang.
vendor: rocm
device: cuda
backend: nccl
devices: 8
micro_tokens: 8192
typical_gib: 64
masks: [HIP_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]
gres: gpu
env:
  NCCL_DEBUG: WARN
network_env:
  NCCL_IB_TIMEOUT: "22"
  NCCL_SOCKET_IFNAME: ^docker0,lo
