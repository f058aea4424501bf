"""Orientation, symmetry operations and RMSD of molecular geometries."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

AxisSigns = tuple[int, ...]  # the factor of x, y and z

_REFLECTION_SIGNS: AxisSigns = (1, 1, -1)
# Maximum distance between an atom and the image of its equivalent atom: about 2° of twist in a biaryl.
_MIRROR_TOLERANCE_BOHR = 0.15
# The same distance for a relaxed geometry, in which a larger asymmetry is physical.
_SYMMETRY_TOLERANCE_BOHR = 0.02


@dataclass(frozen=True)
class SymmetryOperation:
    """Multiplication of the axes by `signs`, which maps atom i to atom `permutation[i]`."""

    permutation: tuple[int, ...]
    signs: AxisSigns = _REFLECTION_SIGNS

    def transform_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return vectors[list(self.permutation)] * self.signs


class MirrorPlane(SymmetryOperation):
    """The plane z = 0."""


def symmetrize_vectors(vectors: np.ndarray, operation: SymmetryOperation | None) -> np.ndarray:
    return vectors if operation is None else (vectors + operation.transform_vectors(vectors)) / 2


def impose_symmetry(vectors: np.ndarray, operations: Iterable[SymmetryOperation | None]) -> np.ndarray:
    for operation in operations:
        vectors = symmetrize_vectors(vectors, operation)
    return vectors


def compute_distance_matrix(positions: np.ndarray, other_positions: np.ndarray | None = None) -> np.ndarray:
    return np.linalg.norm(
        positions[:, None] - (positions if other_positions is None else other_positions), axis=2
    )


def compute_rigid_motions(positions: np.ndarray, masses: np.ndarray | None = None) -> np.ndarray:
    """Compute orthonormal translations and rotations as columns, mass-weighted if `masses` is given."""
    x, y, z = (positions - positions.mean(axis=0)).T
    ones = np.ones_like(x)
    zeros = np.zeros_like(x)
    motions = np.array(
        [
            (ones, zeros, zeros),
            (zeros, ones, zeros),
            (zeros, zeros, ones),
            (zeros, -z, y),
            (z, zeros, -x),
            (-y, x, zeros),
        ]
    )
    if masses is not None:
        motions = motions * np.sqrt(masses)
    singular_vectors, singular_values, _ = np.linalg.svd(motions.T.reshape(-1, 6), full_matrices=False)
    return singular_vectors[:, singular_values > 1e-3 * singular_values[0]]  # a linear molecule has five


def find_mirror_plane(
    atomic_numbers: np.ndarray, positions: np.ndarray, tolerance: float = 1e-9
) -> MirrorPlane | None:
    """Return the mirror plane z = 0 if `positions` have it in their current orientation, else None."""
    permutation = _find_atom_permutation(atomic_numbers, positions, _REFLECTION_SIGNS, tolerance)
    return MirrorPlane(permutation) if permutation else None


def find_symmetry_operations(atomic_numbers: np.ndarray, positions: np.ndarray) -> list[SymmetryOperation]:
    """Return the D2h operations along the Cartesian axes that preserve the geometry, except the identity."""
    return [
        SymmetryOperation(permutation, signs)
        for signs in product((1, -1), repeat=3)
        if -1 in signs
        and (
            permutation := _find_atom_permutation(atomic_numbers, positions, signs, _SYMMETRY_TOLERANCE_BOHR)
        )
    ]


def _find_atom_permutation(
    atomic_numbers: np.ndarray, positions: np.ndarray, signs: AxisSigns, tolerance: float
) -> tuple[int, ...] | None:
    image_distances = compute_distance_matrix(positions * signs, positions)
    permutation = image_distances.argmin(axis=1)
    is_involution = (permutation[permutation] == np.arange(len(atomic_numbers))).all()
    if (
        is_involution
        and (atomic_numbers[permutation] == atomic_numbers).all()
        and image_distances.min(axis=1).max() < tolerance
    ):
        return tuple(permutation.tolist())
    return None


def get_standard_orientation(
    atomic_numbers: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, MirrorPlane | None]:
    """Rotate a geometry onto its principal axes, and make an approximate mirror plane exact.

    The orientation does not depend on the atom order, so neither does the error of the DFT grid.
    """
    centred_positions = positions - np.average(positions, axis=0, weights=atomic_numbers)
    principal_axes = np.linalg.eigh(centred_positions.T * atomic_numbers @ centred_positions)[1][:, ::-1]
    principal_axes[:, 2] *= np.linalg.det(principal_axes)  # a reflection would give the other enantiomer
    orientations = [centred_positions @ np.roll(principal_axes, shift, axis=1) for shift in range(3)]
    for orientation in chain(
        orientations,
        *(_generate_symmetric_top_rotations(atomic_numbers, orientation) for orientation in orientations),
    ):
        if mirror := find_mirror_plane(atomic_numbers, orientation, _MIRROR_TOLERANCE_BOHR):
            return symmetrize_vectors(orientation, mirror), mirror
    return orientations[0], None


def _generate_symmetric_top_rotations(
    atomic_numbers: np.ndarray, positions: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the rotations about x that put an atom at z = 0, if the principal axes y and z are degenerate."""
    moment_y, moment_z = atomic_numbers @ positions[:, 1:] ** 2
    if np.isclose(moment_y, moment_z, rtol=0.05):
        yz_complex = positions[:, 1] + 1j * positions[:, 2]
        for atom in np.argsort(-np.abs(yz_complex), kind="stable"):
            rotated_yz = yz_complex * np.exp(-1j * np.angle(yz_complex[atom]))
            yield np.column_stack([positions[:, 0], rotated_yz.real, rotated_yz.imag])


def compute_rmsd(positions: np.ndarray, other_positions: np.ndarray) -> float:
    """Compute the root-mean-square deviation after optimal superposition (Kabsch algorithm)."""
    a = positions - positions.mean(axis=0)
    b = other_positions - other_positions.mean(axis=0)
    u, singular_values, vt = np.linalg.svd(a.T @ b)
    singular_values[-1] *= np.sign(np.linalg.det(u @ vt))
    return float(np.sqrt(max((a**2).sum() + (b**2).sum() - 2 * singular_values.sum(), 0) / len(a)))
