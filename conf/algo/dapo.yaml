# Yu et al. 2025, "DAPO: An Open-Source LLM Reinforcement Learning System at Scale".
name: dapo
needs: {rows: prompts, trained: [actor], frozen: [reference], sampler: true, reward: true, group_baseline: true}
_target_: trainers.algorithms.policy_gradient.PolicyGradient
clip_low: 0.2
clip_high: 0.28
clip_dual: 10.0
kl_coef: 0.0
loss_aggregation: token-mean
dynamic_sampling: true
overlong_buffer: ${floor_div:${rollout.max_new_tokens},5}
