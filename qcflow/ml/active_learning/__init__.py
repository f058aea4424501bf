"""Selection of the next molecules to compute."""

__all__ = ["batch"]
