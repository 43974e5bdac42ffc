"""Sampling responses, and sharing that work among ranks."""
