"""The functionals, basis sets and geometries that the tuned engine supports."""

import numpy as np
from pyscf import dft, gto

from qcflow.engines.tuned.exchange import get_exact_exchange

# Compiled into the CPU kernels: after changing it, delete cpu/__pycache__.
MAX_ORBITAL_DEGREE = 2
# At an eigenvalue near 1e-6, float32 rounding alone causes an orbital gradient of 1e-4, the SCF tolerance.
_MIN_OVERLAP_EIGENVALUE = 1e-5


def supports_functional(functional: str) -> bool:
    """Return whether `functional` is a GGA or a global or range-separated hybrid GGA, without VV10."""
    if dft.libxc.xc_type(functional) != "GGA" or dft.libxc.is_nlc(functional):
        return False
    # The metric of an operator with a negative coefficient has no Cholesky factor.
    operator = get_exact_exchange(functional).operator
    return operator.short_range >= 0 and operator.long_range >= 0 and operator.omega >= 0


def supports_method(mol: gto.Mole, functional: str) -> bool:
    """Return whether the kernels support both `functional` and the basis of `mol`."""
    return supports_functional(functional) and bool(mol._bas[:, gto.ANG_OF].max() <= MAX_ORBITAL_DEGREE)


def is_well_conditioned(mol: gto.Mole) -> bool:
    """Return whether the overlap matrix is conditioned well enough for float32 and integral screening.

    Diffuse functions or a polyyne chain can make the basis nearly linearly dependent.
    """
    return bool(np.linalg.eigvalsh(mol.intor_symmetric("int1e_ovlp"))[0] > _MIN_OVERLAP_EIGENVALUE)
