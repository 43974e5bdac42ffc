"""Turns a checked config into running workers: here, over SSH or under Slurm. Nothing here imports torch."""
