"""Episodes of several turns: with tools and environments, with a function that replies, or under a user's own loop."""
