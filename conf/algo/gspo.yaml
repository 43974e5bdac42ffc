# Zheng et al. 2025, "Group Sequence Policy Optimization".
defaults: [grpo, _self_]
name: gspo
kl_coef: 0.0
ratio: sequence
clip_low: 3.0e-4
clip_high: 4.0e-4
clip_dual: .inf
