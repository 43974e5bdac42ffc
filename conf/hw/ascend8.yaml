vendor: ascend
device: npu
backend: hccl
devices: 8
micro_tokens: 8192
typical_gib: 64
masks: [ASCEND_RT_VISIBLE_DEVICES]
gres: npu
setup_scripts:
  - [/usr/local/Ascend/ascend-toolkit/set_env.sh, /usr/local/Ascend/cann/set_env.sh]
  - [/usr/local/Ascend/nnal/atb/set_env.sh, null]
env:
  HCCL_IF_BASE_PORT: "24703"
  LCAL_COMM_ID: 127.0.0.1:27001
  MALLOC_MMAP_THRESHOLD_: "512768"
  PYTORCH_NPU_ALLOC_CONF: expandable_segments:True
  TASK_QUEUE_ENABLE: "2"  # The launcher makes it 1 where vLLM captures graphs.
ports: [HCCL_IF_BASE_PORT, LCAL_COMM_ID]
preload: [libjemalloc.so.2]
open_files: 32768
