"""A compact auxiliary basis, generated from the exponents of the orbital basis."""

from pyscf import gto

_CALCIUM_ATOMIC_NUMBER = 20


def make_auxbasis(mol: gto.Mole) -> dict[str, list]:
    """Generate uncontracted auxiliary shells for each element of `mol`, in PySCF's format."""
    return {symbol: _generate_shells(gto.charge(symbol), shells) for symbol, shells in mol._basis.items()}


def make_reduced_auxbasis(mol: gto.Mole) -> dict[str, list]:
    """Return a subset of the auxiliary basis that is accurate enough for the sign of a curvature."""
    return {
        symbol: _drop_core_polarization(gto.charge(symbol), shells)
        for symbol, shells in make_auxbasis(mol).items()
    }


def _generate_shells(atomic_number: int, orbital_shells: list) -> list:
    """Generate geometric series of exponents that span the products of `orbital_shells`.

    The single f shell on a first-row atom reduces the error in λ from 3-5 meV to under 1 meV.
    """
    max_exponents: dict[int, float] = {}
    for degree, *primitives in orbital_shells:
        max_exponents[degree] = max(
            max_exponents.get(degree, 0.0), *(primitive[0] for primitive in primitives)
        )
    min_exponent = min(primitive[0] for _, *primitives in orbital_shells for primitive in primitives)
    # For each angular momentum: (first exponent, exponent limit, ratio).
    if atomic_number <= 2:
        series = [(1.5 * min_exponent, 2 * max_exponents[0], 3.3), (2.2 * min_exponent, 1.6, 4.0)]
        if 1 in max_exponents:
            series.append((1.2 * max_exponents[1], 0.0, 3.0))
    else:
        max_p_exponent = max_exponents.get(1, 1.0)
        series = [
            (min_exponent, 2 * max_exponents[0], 2.1),
            (1.2 * min_exponent, 5 * max_p_exponent, 2.1),
            (1.5 * min_exponent, 1.5 * max_p_exponent, 2.4),
            (
                (4.0 if atomic_number <= 10 else 2.5) * min_exponent,
                max(2 * max_exponents.get(2, 0.0), 0.7),
                3.0,
            ),
        ]
    has_d_shell = atomic_number > _CALCIUM_ATOMIC_NUMBER and 2 in max_exponents
    if has_d_shell:  # exchange within a filled d shell
        series.append((8 * min_exponent, max_exponents[2] / 1.5, 3.0))
    shells = []
    for degree, (exponent, exponent_limit, ratio) in enumerate(series):
        while True:
            shells.append([degree, [exponent, 1.0]])
            # A small core allows a larger ratio: its error is the same in every state and geometry.
            step_ratio = ratio * (1.4 if exponent > max(12 * min_exponent, 2.3) and not has_d_shell else 1.0)
            if exponent * step_ratio**0.5 > exponent_limit:
                break
            exponent *= step_ratio
    return shells


def _drop_core_polarization(atomic_number: int, shells: list) -> list:
    """Remove the shells that polarise a first-row atom's core, which have little effect on curvatures."""
    if not 2 < atomic_number <= 10:
        return shells
    return [
        [degree, primitive]
        for degree, primitive in shells
        if not degree or primitive[0] < 0.07 * atomic_number**2
    ]
