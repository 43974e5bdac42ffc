_target_: examples/flow_matching/trajectories.py:Recorded
size: 4096
seed: 0
