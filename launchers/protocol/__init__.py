"""The messages between a launcher and its nodes."""
