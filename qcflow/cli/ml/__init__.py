"""The machine-learning commands."""
