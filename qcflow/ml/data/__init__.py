"""Labelled datasets, chemical families and data splits."""

__all__ = ["dataset", "families", "flags", "outliers", "protocols", "sources", "splits"]
