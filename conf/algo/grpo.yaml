# Shao et al. 2024, "DeepSeekMath".
name: grpo
needs: {rows: prompts, trained: [actor], frozen: [reference], sampler: true, reward: true, group_baseline: true}
_target_: trainers.algorithms.policy_gradient.PolicyGradient
clip_low: 0.2
clip_high: 0.2
clip_dual: 3.0
kl_coef: 0.001
loss_aggregation: seq-mean-token-mean
dynamic_sampling: false
overlong_buffer: 0
