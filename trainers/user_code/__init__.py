"""Rewards and environments may hang or crash, so each runs in a process that can be killed."""
