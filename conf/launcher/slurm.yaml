# What to ask for is in the `slurm` block.
name: slurm
_target_: launchers.slurm.Slurm
