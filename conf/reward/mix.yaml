# A weighted sum of reward.parts.
name: mix
