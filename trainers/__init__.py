"""A small, fast LLM trainer. `python -m trainers --help` shows how to run it."""
