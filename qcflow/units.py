"""Conversion factors from atomic units (CODATA 2018)."""

BOHR_ANGSTROM = 0.529177210903
HARTREE_EV = 27.211386245988
# Wavenumber in cm⁻¹ of a mode whose mass-weighted curvature is 1 Eh / (bohr² dalton).
CURVATURE_CM = 5140.4871
DIPOLE_DEBYE = 2.541746473
