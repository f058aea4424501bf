"""Metrics, similarity, parallel execution and output files."""

__all__ = [
    "cache_root",
    "extras",
    "figures",
    "headings",
    "metrics",
    "outputs",
    "overwriting",
    "parallel",
    "similarity",
]
