"""Bond perception from a geometry, the single definition of which atoms are bonded.

Positions are in Å. A length ratio is a distance divided by the sum of the two covalent radii.
"""

import numpy as np
from ase.data import covalent_radii

from qcflow.geometry.symmetry import compute_distance_matrix

_NON_METALS = {0, 1, 2, *range(5, 11), *range(14, 19), *range(32, 37), *range(52, 55), 85, 86}
METALS = frozenset(range(len(covalent_radii))) - _NON_METALS
# N, O, P, S, As, Se, Te and the halogens.
_LONE_PAIR_ELEMENTS = [7, 8, 9, 15, 16, 17, 33, 34, 35, 52, 53]
# Non-metals from the third period on, which can be the centre of a linear three-centre bond.
_HYPERVALENT_ELEMENTS = [14, 15, 16, 17, 32, 33, 34, 35, 52, 53]
_BORON = 5

_MAX_BONDED_RATIO = 1.25
# Hysteresis around _MAX_BONDED_RATIO: a stretched bond or a close contact is not a reaction.
_BOND_FORMATION_RATIO = 1.08
_BOND_CLEAVAGE_RATIO = 1.35
_THREE_CENTRE_CLEAVAGE_RATIO = 1.7
_MAX_THREE_CENTRE_COSINE = np.cos(np.radians(140))
_MAX_STRETCH_FACTOR = 1.2  # times the bond's length in the reference geometry


def _compute_length_ratios(atomic_numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    radii = covalent_radii[atomic_numbers]
    return compute_distance_matrix(positions) / (radii[:, None] + radii)


def perceive_bonds(
    atomic_numbers: np.ndarray, positions: np.ndarray, expected_adjacency: np.ndarray | None = None
) -> np.ndarray:
    """Return the adjacency matrix of a geometry.

    If `expected_adjacency` is given, the result differs from it only where a reaction has occurred. A dative
    bond or one side of a three-centre bond, which SMILES include or omit by convention, is not a new bond.
    """
    length_ratios = _compute_length_ratios(atomic_numbers, positions)
    np.fill_diagonal(length_ratios, np.inf)
    if expected_adjacency is None:
        return length_ratios < _MAX_BONDED_RATIO
    adjacency = np.where(
        expected_adjacency, length_ratios <= _BOND_CLEAVAGE_RATIO, length_ratios < _BOND_FORMATION_RATIO
    )
    is_metal = np.isin(atomic_numbers, list(METALS))
    has_lone_pair = np.isin(atomic_numbers, _LONE_PAIR_ELEMENTS)
    is_dative = is_metal[:, None] | ((atomic_numbers == _BORON)[:, None] & has_lone_pair)
    adjacency &= expected_adjacency | ~(is_dative | is_dative.T)

    for central_atom, end_atom in np.argwhere(adjacency != expected_adjacency):
        if atomic_numbers[central_atom] in _HYPERVALENT_ELEMENTS and has_lone_pair[end_atom]:
            neighbours = np.flatnonzero(
                expected_adjacency[central_atom] | (length_ratios[central_atom] < _MAX_BONDED_RATIO)
            )
            bond_directions = positions[[end_atom, *neighbours]] - positions[central_atom]
            bond_directions /= np.linalg.norm(bond_directions, axis=1, keepdims=True)
            opposite_atoms = neighbours[bond_directions[1:] @ bond_directions[0] < _MAX_THREE_CENTRE_COSINE]
            if any(
                min(ratio_pair) < _MAX_BONDED_RATIO and max(ratio_pair) < _THREE_CENTRE_CLEAVAGE_RATIO
                for ratio_pair in (
                    (length_ratios[central_atom, end_atom], length_ratios[central_atom, opposite_atom])
                    for opposite_atom in opposite_atoms
                )
            ):
                adjacency[central_atom, end_atom] = adjacency[end_atom, central_atom] = expected_adjacency[
                    central_atom, end_atom
                ]
    return adjacency


def has_stretched_bond(
    atomic_numbers: np.ndarray, reference_positions: np.ndarray, positions: np.ndarray
) -> bool:
    """Return whether a bond at `reference_positions` is over 20% longer at `positions`."""
    max_distances = _MAX_STRETCH_FACTOR * compute_distance_matrix(reference_positions)
    is_longer = compute_distance_matrix(positions) > max_distances
    return bool((perceive_bonds(atomic_numbers, reference_positions) & is_longer).any())
