"""Scoring responses, in a process that can be killed."""
