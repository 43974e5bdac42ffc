"""Models that also read images."""
