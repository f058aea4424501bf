"""Molecular descriptors and fingerprints, computed from SMILES and cached on disk."""

__all__ = ["blocks", "compute", "correlation", "graph", "molecule", "table"]
