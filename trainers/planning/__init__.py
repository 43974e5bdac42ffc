"""Whether a run fits its devices, and how it is laid out on them. Nothing here imports torch."""
