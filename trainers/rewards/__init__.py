"""Scoring responses. Code that may hang runs in a process that can be killed."""
