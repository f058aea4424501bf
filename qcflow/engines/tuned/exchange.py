"""The exact exchange of a hybrid functional, as a weight and a two-electron operator."""

from typing import NamedTuple

from pyscf.dft import numint


class TwoElectronOperator(NamedTuple):
    """The operator (short_range erfc(ωr) + long_range erf(ωr)) / r, with `omega` in 1/bohr."""

    short_range: float
    long_range: float
    omega: float


COULOMB_OPERATOR = TwoElectronOperator(short_range=1.0, long_range=1.0, omega=0.0)


class ExactExchange(NamedTuple):
    """`weight` times the exchange energy of `operator`, whose larger coefficient is 1."""

    weight: float
    operator: TwoElectronOperator


def get_exact_exchange(functional: str) -> ExactExchange:
    """Return the exact exchange of `functional`, a PySCF code. A global hybrid has `COULOMB_OPERATOR`."""
    omega, long_range, short_range = map(float, numint.NumInt().rsh_and_hybrid_coeff(functional))
    if not omega or short_range == long_range:
        return ExactExchange(short_range, COULOMB_OPERATOR)
    weight = max(short_range, long_range, key=abs)
    return ExactExchange(weight, TwoElectronOperator(short_range / weight, long_range / weight, omega))
