# Agarwal et al. 2023, "On-Policy Distillation of Language Models", with the reverse KL of the sampled tokens.
name: distill
needs:
  rows: prompts
  trained: [actor]
  frozen: [teacher]
  sampler: true
  # Responses are scored only with `reward=`, an environment or an agent.
  reward: ${may_be_rewarded:}
  group_baseline: ${.reward}
_target_: trainers.algorithms.distill.Distillation
default_lr: 1.0e-5
loss_aggregation: token-mean
