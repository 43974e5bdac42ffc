_target_: examples/flow_matching/policy.py:mlp
width: 128
depth: 3
