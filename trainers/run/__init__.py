"""What a launcher and its workers share about a run. Nothing here imports torch."""
