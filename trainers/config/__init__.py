"""The config's keys and their checks. Nothing here imports torch."""
