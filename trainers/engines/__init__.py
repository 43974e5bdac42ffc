"""Engines decide where parameters, gradients and optimizer state lie, and take the optimizer's steps.

Start with `base.py`, which is all that algorithms see. The built-in engines share `parallel_engine.py`, and differ in
their `ParallelModel`: `replicated.py` for ddp, and `sharded.py` under `zero.py` and `mesh.py`.
"""
