"""The parts of online RL, which lead from prompts through rollouts to mini-batches."""
