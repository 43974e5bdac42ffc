"""What ranks say to each other, outside the engines."""
