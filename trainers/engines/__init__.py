"""All that knows how parameters are placed."""
