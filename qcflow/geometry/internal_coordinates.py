"""Redundant internal coordinates: stretches, bends and torsions."""

from itertools import combinations, product

import numpy as np
from ase.data import covalent_radii
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.csgraph import minimum_spanning_tree

from qcflow.geometry.connectivity import perceive_bonds
from qcflow.geometry.symmetry import compute_distance_matrix, compute_rigid_motions
from qcflow.units import BOHR_ANGSTROM

_LINEAR_ANGLE_RAD = np.radians(155)
_SINGULAR_ANGLE_RAD = np.radians(170)
# Bounds the step along motions that the coordinates do not span, in Eh/bohr². The value is for 16 atoms, and
# is scaled down for larger molecules, whose real modes are softer.
_STEP_REGULARIZATION = 1e-6
# Only keeps the metric non-singular, in Eh/bohr². A larger value would suppress forces along soft modes.
_METRIC_REGULARIZATION = 1e-11


class InternalCoordinates:
    """A set of coordinates that is defined at one geometry and stays valid for any change of torsions.

    A near-linear bend is described by the sum of its two unit bond vectors, and torsions are defined across
    it, because both the angle and the torsions through it are singular at 180°.
    """

    def __init__(self, atomic_numbers: np.ndarray, positions: np.ndarray) -> None:
        radii = covalent_radii[atomic_numbers] / BOHR_ANGSTROM
        single_bond_lengths = radii[:, None] + radii
        distances = compute_distance_matrix(positions)
        adjacency = perceive_bonds(atomic_numbers, positions * BOHR_ANGSTROM)
        adjacency |= minimum_spanning_tree(distances / single_bond_lengths).toarray() > 0
        adjacency = (adjacency | adjacency.T) & ~np.eye(len(atomic_numbers), dtype=bool)
        neighbours = [np.flatnonzero(row).tolist() for row in adjacency]

        def is_collinear(i: int, j: int, k: int, min_angle_rad: float = _LINEAR_ANGLE_RAD) -> bool:
            dot_product = (positions[i] - positions[j]) @ (positions[k] - positions[j])
            return abs(dot_product) > -np.cos(min_angle_rad) * distances[i, j] * distances[k, j]

        def find_axis_end(previous_atom: int, end_atom: int) -> tuple[int, list[int]]:
            """Return the first atom of a collinear chain with off-axis neighbours, and those neighbours."""
            for _ in atomic_numbers:
                next_atoms = [atom for atom in neighbours[end_atom] if atom != previous_atom]
                off_axis_atoms = [
                    atom for atom in next_atoms if not is_collinear(previous_atom, end_atom, atom)
                ]
                if off_axis_atoms or not next_atoms:
                    return end_atom, off_axis_atoms
                previous_atom = end_atom
                end_atom = next_atoms[0]
            return end_atom, []

        self.bonds = np.argwhere(np.triu(adjacency))
        bends = [
            (i, j, k) for j, bonded_atoms in enumerate(neighbours) for i, k in combinations(bonded_atoms, 2)
        ]
        self.angles = _to_index_array([bend for bend in bends if not is_collinear(*bend)], 3)
        self.linear_bends = _to_index_array([bend for bend in bends if is_collinear(*bend)], 3)

        # Force constants after Fischer and Almlöf, J. Phys. Chem. 1992, 96, 9768, simplified.
        bond_elongations = distances - single_bond_lengths
        torsion_force_constants: dict[tuple[int, ...], float] = {}
        for a, b in self.bonds.tolist():
            j, j_substituents = find_axis_end(b, a)
            k, k_substituents = find_axis_end(a, b)
            decay = np.exp(-2.85 * bond_elongations[j, k])
            force_constant = 0.0015 + 30 * decay / (distances[j, k] * single_bond_lengths[j, k]) ** 4 / 2
            for i, m in product(j_substituents, k_substituents):
                if len({i, j, k, m}) == 4:
                    torsion_force_constants[min((i, j, k, m), (m, k, j, i))] = (
                        force_constant if adjacency[j, k] else 2e-4
                    )
        for central_atom, bonded_atoms in enumerate(neighbours):
            if len(bonded_atoms) == 3:
                for i, j, m in (np.roll(bonded_atoms, shift).tolist() for shift in range(3)):
                    torsion_force_constants[i, central_atom, j, m] = 0.01
        # Omit only singular torsions: a bent alkyne's terminal bond is nearly collinear with the axis, but
        # must still rotate about it.
        torsion_force_constants = {
            (i, j, k, m): force_constant
            for (i, j, k, m), force_constant in torsion_force_constants.items()
            if not (is_collinear(i, j, k, _SINGULAR_ANGLE_RAD) or is_collinear(j, k, m, _SINGULAR_ANGLE_RAD))
        }
        self.torsions = _to_index_array(list(torsion_force_constants), 4)

        has_hydrogen = (atomic_numbers[self.angles] == 1).any(axis=1)
        self.force_constants = np.concatenate(
            [
                0.33 * np.exp(-1.8 * np.minimum(bond_elongations[tuple(self.bonds.T)], 1.0)),
                np.where(has_hydrogen, 0.13, 0.22),
                np.full(3 * len(self.linear_bends), 0.07),
                list(torsion_force_constants.values()),
            ]
        )
        self._torsion_slice = slice(len(self.force_constants) - len(torsion_force_constants), None)

    def evaluate_geometry(self, positions: np.ndarray) -> "InternalGeometry":
        return InternalGeometry(self, positions)

    def is_valid_geometry(self, positions: np.ndarray) -> bool:
        """Return whether every angle is below `_SINGULAR_ANGLE_RAD`, where its torsions become singular."""
        return bool(_compute_bends(positions[self.angles])[0].max(initial=0) < _SINGULAR_ANGLE_RAD)

    def compute_difference(self, values: np.ndarray, reference_values: np.ndarray) -> np.ndarray:
        difference = values - reference_values
        difference[self._torsion_slice] = _wrap_angles(difference[self._torsion_slice])
        return difference


class InternalGeometry:
    """The values of the internal coordinates and their Wilson B matrix at one geometry."""

    def __init__(self, coordinates: InternalCoordinates, positions: np.ndarray) -> None:
        self.coordinates = coordinates
        self.positions = positions
        coordinate_groups = [
            (coordinates.bonds, *_compute_stretches(positions[coordinates.bonds])),
            (coordinates.angles, *_compute_bends(positions[coordinates.angles])),
            (
                coordinates.linear_bends.repeat(3, axis=0),
                *_compute_linear_bends(positions[coordinates.linear_bends]),
            ),
            (coordinates.torsions, *_compute_torsions(positions[coordinates.torsions])),
        ]
        self.values = np.concatenate([values for _, values, _ in coordinate_groups])
        wilson_matrix = np.zeros((len(self.values), *positions.shape))
        row_offset = 0
        for atom_indices, _, derivatives in coordinate_groups:
            wilson_matrix[row_offset + np.arange(len(atom_indices))[:, None], atom_indices] = derivatives
            row_offset += len(atom_indices)
        wilson_matrix = wilson_matrix.reshape(len(self.values), -1)
        self.rigid_motions = compute_rigid_motions(positions)
        self.wilson_matrix = wilson_matrix - wilson_matrix @ self.rigid_motions @ self.rigid_motions.T
        self._weighted_wilson_matrix = self.wilson_matrix * coordinates.force_constants[:, None]
        self._metric_cholesky = self._factorize_matrix(
            self.wilson_matrix.T @ self._weighted_wilson_matrix, _METRIC_REGULARIZATION
        )

    def to_internal_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return self._weighted_wilson_matrix @ cho_solve(
            self._metric_cholesky, gradient.ravel(), check_finite=False
        )

    def to_cartesian_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return (gradient @ self.wilson_matrix).reshape(-1, 3)

    def remove_rigid_motion(self, vector: np.ndarray) -> np.ndarray:
        return vector - (self.rigid_motions @ (vector.ravel() @ self.rigid_motions)).reshape(-1, 3)

    def compute_newton_step(self, hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Compute the Cartesian Newton step for a positive definite `hessian` in internal coordinates."""
        regularization = _STEP_REGULARIZATION * min(16 / len(self.positions), 1) ** 2
        cholesky_factor = self._factorize_matrix(
            self.wilson_matrix.T @ hessian @ self.wilson_matrix, regularization
        )
        return -cho_solve(cholesky_factor, self.remove_rigid_motion(gradient).ravel()).reshape(-1, 3)

    def apply_step(self, step: np.ndarray) -> np.ndarray:
        """Return the positions after a Cartesian `step`, by iterative back-transformation.

        The internal coordinates change as `step` implies to first order, so a rotation stretches no bond.
        """
        target_values = self.values + self.wilson_matrix @ step.ravel()
        positions = self.positions + step
        correction = step
        for _ in range(8):
            if np.abs(correction).max() < 5e-3:
                break
            geometry = self.coordinates.evaluate_geometry(positions)
            residual = self.coordinates.compute_difference(target_values, geometry.values)
            weighted_residual = residual @ geometry._weighted_wilson_matrix
            correction = cho_solve(geometry._metric_cholesky, weighted_residual).reshape(-1, 3)
            positions = positions + correction
        return positions

    def _factorize_matrix(self, matrix: np.ndarray, regularization: float) -> tuple[np.ndarray, bool]:
        return cho_factor(
            matrix + self.rigid_motions @ self.rigid_motions.T + regularization * np.eye(len(matrix))
        )


def compute_max_torsion_change(
    atomic_numbers: np.ndarray, initial_positions: np.ndarray, final_positions: np.ndarray
) -> float:
    """Compute the largest change of a torsion between non-hydrogen atoms, in radians."""
    torsions = InternalCoordinates(atomic_numbers, initial_positions).torsions
    torsions = torsions[(atomic_numbers[torsions] > 1).all(axis=1)]
    initial_angles = _compute_torsions(initial_positions[torsions])[0]
    final_angles = _compute_torsions(final_positions[torsions])[0]
    return float(np.abs(_wrap_angles(final_angles - initial_angles)).max(initial=0))


def _wrap_angles(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _to_index_array(atom_tuples: list, tuple_length: int) -> np.ndarray:
    return np.array(atom_tuples, dtype=int).reshape(-1, tuple_length)


def _compute_dot_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=1, keepdims=True)


def _normalize_vectors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(_compute_dot_products(vectors, vectors))
    return vectors / norms, norms


def _compute_stretches(atom_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    direction, length = _normalize_vectors(atom_positions[:, 0] - atom_positions[:, 1])
    return length[:, 0], np.stack([direction, -direction], axis=1)


def _compute_bends(atom_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    u, u_length = _normalize_vectors(atom_positions[:, 0] - atom_positions[:, 1])
    v, v_length = _normalize_vectors(atom_positions[:, 2] - atom_positions[:, 1])
    cosine = _compute_dot_products(u, v).clip(-1 + 1e-10, 1 - 1e-10)
    sine = np.sqrt(1 - cosine**2)
    first_derivative = (cosine * u - v) / (u_length * sine)
    last_derivative = (cosine * v - u) / (v_length * sine)
    return np.arccos(cosine[:, 0]), np.stack(
        [first_derivative, -first_derivative - last_derivative, last_derivative], axis=1
    )


def _compute_linear_bends(atom_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    normalized_bonds = [_normalize_vectors(atom_positions[:, end] - atom_positions[:, 1]) for end in (0, 2)]
    first_derivative, last_derivative = (
        ((np.eye(3) - u[:, :, None] * u[:, None]) / r[:, None]).reshape(-1, 3) for u, r in normalized_bonds
    )
    return (normalized_bonds[0][0] + normalized_bonds[1][0]).ravel(), np.stack(
        [first_derivative, -first_derivative - last_derivative, last_derivative], axis=1
    )


def _compute_torsions(atom_positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first_bond = atom_positions[:, 1] - atom_positions[:, 0]
    last_bond = atom_positions[:, 3] - atom_positions[:, 2]
    axis, axis_length = _normalize_vectors(atom_positions[:, 2] - atom_positions[:, 1])
    first_normal = np.cross(first_bond, axis)
    last_normal = np.cross(axis, last_bond)
    angle = np.arctan2(
        _compute_dot_products(first_bond, last_normal), _compute_dot_products(first_normal, last_normal)
    )
    first_derivative = -first_normal / _compute_dot_products(first_normal, first_normal)
    last_derivative = last_normal / _compute_dot_products(last_normal, last_normal)
    central_term = (
        _compute_dot_products(last_bond, axis) * last_derivative
        - _compute_dot_products(first_bond, axis) * first_derivative
    ) / axis_length
    return angle[:, 0], np.stack(
        [first_derivative, central_term - first_derivative, -central_term - last_derivative, last_derivative],
        axis=1,
    )
