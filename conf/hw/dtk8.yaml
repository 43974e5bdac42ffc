# Hygon DCUs. A site adds hw.env.NCCL_IB_HCA, and hipBLASLt's folder as hw.env.LD_LIBRARY_PATH.
vendor: dtk
device: cuda
backend: nccl
devices: 8
micro_tokens: 8192
typical_gib: 64
masks: [HIP_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]
gres: dcu
setup_scripts: [/opt/dtk/env.sh]
env:
  CUDA_DEVICE_MAX_CONNECTIONS: "1"
  HSA_FORCE_FINE_GRAIN_PCIE: "1"
  NCCL_ALGO: Ring
  NCCL_IB_TIMEOUT: "22"
  NCCL_MIN_NCHANNELS: "20"
  NCCL_MIN_P2P_NCHANNELS: "8"
  NCCL_NCHANNELS_PER_PEER: "8"
  NCCL_NET_GDR_LEVEL: SYS
  NCCL_NET_GDR_READ: "0"
  NCCL_P2P_LEVEL: "5"
  OMP_NUM_THREADS: "1"
