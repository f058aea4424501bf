"""The private Dask scheduler and its workers."""
