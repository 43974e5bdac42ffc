_target_: examples/flow_matching/policy.py:mlp
width: 512
depth: 4
