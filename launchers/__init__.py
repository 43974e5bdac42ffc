"""Config in, processes out. Nothing here imports torch."""
