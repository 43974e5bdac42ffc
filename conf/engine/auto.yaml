# The first of ddp, zero1, zero2, zero3 and zero3 with offload that fits, by an estimate of memory.
name: auto
_target_: trainers.engines.ddp.DDPEngine
