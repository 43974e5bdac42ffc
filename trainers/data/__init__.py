"""Files -> rows -> token sequences -> packs."""
