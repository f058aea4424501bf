"""Export and import of tables, geometries and datasets."""
