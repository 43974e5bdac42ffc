"""The collectives outside the engines, and the ranks' liveness."""
