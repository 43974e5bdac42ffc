"""Conversations as text and tokens: messages, chat templates, and the spans that carry loss.

Begin with `rendering.py`, which states the rule that the other modules serve.
"""
