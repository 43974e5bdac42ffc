_target_: examples/flow_matching/trajectories.py:Endless
