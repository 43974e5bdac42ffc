"""Conversations as text and tokens: messages, chat templates, and the spans that carry loss."""
