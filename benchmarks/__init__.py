"""This trainer beside TRL, on the same work."""
