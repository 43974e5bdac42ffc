"""Measurements of speed and memory, beside peers on the same work. docs/performance.md has the method and figures."""
