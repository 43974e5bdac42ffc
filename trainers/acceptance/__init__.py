"""`doctor --acceptance`: whether this machine trains correctly, and how fast, with no download.

`command.py` and `runner.py` run in the command's own process, without torch. Each part runs in a process of its own,
which starts in `part.py`.
"""
