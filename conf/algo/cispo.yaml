# MiniMax 2025, "MiniMax-M1": DAPO with a loss that caps the importance weight at 1 + clip_high, and drops no token.
defaults: [dapo, _self_]
name: cispo
policy_loss: cispo
