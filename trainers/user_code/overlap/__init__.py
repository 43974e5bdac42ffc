"""Overlapping the calls of a sync function that nobody has declared thread-safe."""
