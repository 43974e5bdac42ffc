"""The images of rows: found, checked, counted in tokens, and decoded when a model needs them."""
