"""Pure functions from a stored record to the columns and flags of the results table."""
