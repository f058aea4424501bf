"""Parsers for the table formats of a molecule list."""
