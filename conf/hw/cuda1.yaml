vendor: cuda
device: cuda
backend: nccl
devices: 1
micro_tokens: 8192
typical_gib: 80
masks: [CUDA_VISIBLE_DEVICES]
gres: gpu
env:
  NCCL_DEBUG: WARN
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  # The flight recorder: after a timeout, each rank's last collectives are in logs/.
  TORCH_FR_BUFFER_SIZE: "2000"
  TORCH_NCCL_DUMP_ON_TIMEOUT: "1"
network_env:
  NCCL_IB_DISABLE: "0"
  NCCL_IB_TIMEOUT: "22"
  NCCL_SOCKET_IFNAME: ^docker0,lo
