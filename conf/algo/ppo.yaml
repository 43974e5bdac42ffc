# Schulman et al. 2017, "Proximal Policy Optimization Algorithms", with the KL penalty in the reward.
name: ppo
needs: {rows: prompts, trained: [actor, critic], frozen: [reference], sampler: true, reward: true}
_target_: trainers.algorithms.ppo.PPO
clip_low: 0.2
clip_high: 0.2
clip_dual: 3.0
kl_coef: 0.001
loss_aggregation: token-mean
