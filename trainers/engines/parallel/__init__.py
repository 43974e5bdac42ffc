"""Ways to split one model over several ranks."""
