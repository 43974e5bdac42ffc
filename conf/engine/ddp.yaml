name: ddp
_target_: trainers.engines.ddp.DDPEngine
