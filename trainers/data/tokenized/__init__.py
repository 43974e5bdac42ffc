"""Rows for SFT and RL, tokenized once and kept in the cache."""
