"""A basis set as flat arrays, for the compiled kernels."""

from typing import NamedTuple

import numpy as np
from pyscf import gto


class PackedBasis(NamedTuple):
    """Groups of functions on one atom that share their exponents, such as Pople's s and p shells.

    A function is a sum of Gaussians (`radial`) times a sum of monomials (its terms). Each `first_*` is an
    array of start offsets, followed by the total count. The last group is the constant function 1: pairing a
    function with it reduces a three-centre integral to a two-centre one.
    """

    atom: np.ndarray  # [group]
    degree: np.ndarray  # [group], the highest angular momentum
    first_primitive: np.ndarray  # [group + 1]
    first_function: np.ndarray  # [group + 1]
    exponent: np.ndarray  # [primitive]
    radial: np.ndarray  # [primitive, function within the group]
    ao_index: np.ndarray  # [function], the AO index in PySCF's order
    first_term: np.ndarray  # [function + 1]
    powers: np.ndarray  # [term, 3]
    angular: np.ndarray  # [term]


def list_monomials(degree: int) -> list[tuple[int, int, int]]:
    """List the powers of x, y and z that sum to `degree`, in PySCF's Cartesian order."""
    return [(x, y, degree - x - y) for x in range(degree, -1, -1) for y in range(degree - x, -1, -1)]


def list_solid_harmonics(degree: int) -> list[list[tuple[tuple[int, int, int], float]]]:
    """List each real solid harmonic of `degree` as (monomial powers, coefficient) pairs."""
    return [
        [
            (powers, float(weight))
            for powers, weight in zip(list_monomials(degree), column, strict=True)
            if weight
        ]
        for column in gto.cart2sph(degree).T
    ]


def pack_basis(mol: gto.Mole) -> PackedBasis:
    """Convert the spherical basis of `mol`. The result does not depend on the geometry."""
    groups: dict[tuple[int, tuple[float, ...]], list] = {}
    ao_index = 0
    for shell in range(mol.nbas):
        degree = mol.bas_angular(shell)
        exponents = mol.bas_exp(shell)
        functions = groups.setdefault((mol.bas_atom(shell), tuple(exponents)), [])
        for radial in mol.bas_ctr_coeff(shell).T * gto.gto_norm(degree, exponents):
            for terms in list_solid_harmonics(degree):
                functions.append((ao_index, radial, terms))
                ao_index += 1
    groups[0, (0.0,)] = [(0, np.ones(1), [((0, 0, 0), 1.0)])]

    functions = [function for group_functions in groups.values() for function in group_functions]
    terms = [term for _, _, function_terms in functions for term in function_terms]
    first_primitive = _compute_offsets([len(exponents) for _, exponents in groups])
    radial = np.zeros((first_primitive[-1], max(map(len, groups.values()))))
    for group, group_functions in enumerate(groups.values()):
        rows = slice(*first_primitive[group : group + 2])
        radial[rows, : len(group_functions)] = np.transpose([weights for _, weights, _ in group_functions])
    return PackedBasis(
        atom=np.array([atom for atom, _ in groups], dtype=np.int64),
        degree=np.array(
            [max(sum(terms[0][0]) for _, _, terms in group_functions) for group_functions in groups.values()]
        ),
        first_primitive=first_primitive,
        first_function=_compute_offsets(list(map(len, groups.values()))),
        exponent=np.concatenate([exponents for _, exponents in groups]),
        radial=radial,
        ao_index=np.array([ao_index for ao_index, _, _ in functions]),
        first_term=_compute_offsets([len(function_terms) for _, _, function_terms in functions]),
        powers=np.array([powers for powers, _ in terms]),
        angular=np.array([weight for _, weight in terms]),
    )


def _compute_offsets(counts: list[int]) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])
