"""Internal coordinates, symmetry and minimisation of a low-cost energy function.

Lengths are in bohr, except in `connectivity`.
"""
