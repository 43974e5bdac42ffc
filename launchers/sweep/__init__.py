"""Running many jobs with -m, and comparing them."""
