# FSDP2, with engine.tp, engine.sp and engine.pp for SFT and pretraining.
name: mesh
_target_: trainers.engines.mesh.MeshEngine
