"""Parsers for the formats of data files. None reads a file whole, and each error names a line or a row."""
