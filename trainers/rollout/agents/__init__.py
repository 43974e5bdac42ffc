"""Episodes in which an environment answers the model's turns."""
