"""Reading and writing the files of a transformers model."""
