"""Cluster providers and task dispatch. No other package imports Dask."""
