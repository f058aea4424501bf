"""The calculation steps for one molecule, as functions that do not depend on Dask."""
