"""The typed config, its checks, and what a launcher hands to its workers. No torch."""
