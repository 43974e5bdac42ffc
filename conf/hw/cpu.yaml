vendor: cpu
device: cpu
backend: gloo
devices: 1
micro_tokens: 2048
env:
  # By default glibc returns each large tensor to the kernel, and the page faults halve the speed.
  MALLOC_MMAP_THRESHOLD_: "4000000000"
  MALLOC_TRIM_THRESHOLD_: "16000000000"
  # By default a waiting thread spins for milliseconds. Beside a busy program, that keeps its partner off the cores.
  GOMP_SPINCOUNT: "1000"
