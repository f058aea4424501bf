"""Comparison of models on held-out data."""

__all__ = ["candidates", "group_metrics", "holdout", "nested_cv"]
