# Liu et al. 2025, "Understanding R1-Zero-Like Training": GRPO without its biases by length and by difficulty.
defaults: [grpo, _self_]
name: dr_grpo
kl_coef: 0.0
scale_advantages: false
loss_aggregation: seq-mean-token-sum-norm
