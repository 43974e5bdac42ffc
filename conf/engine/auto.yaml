# The first of ddp, zero1, zero2 and zero3 that fits, by an estimate of memory. If none does, it tries them with
# smaller packs, then with gradient checkpointing, and only then zero3 with offload.
name: auto
_target_: trainers.engines.ddp.DDPEngine
adjustable: [train.micro_tokens, model.gradient_checkpointing]
