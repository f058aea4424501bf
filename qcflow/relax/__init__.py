"""Geometry optimisation and verification of minima with any engine. Atomic units throughout."""
