# What an environment's `get_reward` or an agent returns, and else reward=math.
name: math
is_fallback: true
