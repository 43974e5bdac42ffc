"""The parts of the built-in sampler."""
