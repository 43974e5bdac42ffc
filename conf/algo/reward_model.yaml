# Stiennon et al. 2020, "Learning to summarize from human feedback".
name: reward_model
needs: {rows: pairs, trained: [actor], score_head: true}
_target_: trainers.algorithms.reward_model.RewardModelling
default_lr: 1.0e-5
