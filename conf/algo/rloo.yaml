# Ahmadian et al. 2024, "Back to Basics". With one update a rollout the ratio is 1, and this is REINFORCE.
defaults: [grpo, _self_]
name: rloo
kl_coef: 0.0
baseline: leave-one-out
scale_advantages: false
loss_aggregation: seq-mean-token-sum
