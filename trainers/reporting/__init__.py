"""What a run shows and records. The loop sends its events to each `Sink` that `sinks.open_sinks` gives it."""
