import numpy as np
import pytest
from ase.build import molecule
from dft import build_oriented_molecule
from scipy.spatial.transform import Rotation

from qcflow.geometry.internal_coordinates import InternalCoordinates, compute_max_torsion_change
from qcflow.geometry.quasi_newton import minimize_energy
from qcflow.geometry.symmetry import compute_rmsd, get_standard_orientation
from qcflow.units import BOHR_ANGSTROM


@pytest.mark.parametrize("smiles", ["CC#N", "C(#Cc1ccccc1)c1ccccc1", "C=C=C", "C#CC#C", "C1CC1", "C=O", "CO"])
def test_internal_coordinates_are_smooth_and_complete_with_collinear_atoms(smiles):
    atomic_numbers, positions, _ = build_oriented_molecule(smiles)
    coordinates = InternalCoordinates(atomic_numbers, positions)
    geometry = coordinates.evaluate_geometry(positions)
    step = geometry.remove_rigid_motion(np.random.default_rng(0).normal(scale=1e-6, size=positions.shape))
    difference = coordinates.compute_difference(
        coordinates.evaluate_geometry(positions + step).values, geometry.values
    )
    assert difference == pytest.approx(geometry.wilson_matrix @ step.ravel(), abs=1e-9)
    assert (
        np.linalg.matrix_rank(geometry.wilson_matrix, tol=1e-3)
        == positions.size - geometry.rigid_motions.shape[1]
    )


def test_large_torsion_step_preserves_bond_lengths():
    atomic_numbers, positions, _ = build_oriented_molecule("C=CC=C")
    coordinates = InternalCoordinates(atomic_numbers, positions)
    geometry = coordinates.evaluate_geometry(positions)
    softest_mode = np.linalg.eigh(
        geometry.wilson_matrix.T * coordinates.force_constants @ geometry.wilson_matrix
    )[1][:, 6]
    displaced_positions = geometry.apply_step(
        0.6 * softest_mode.reshape(-1, 3) / np.abs(geometry.wilson_matrix @ softest_mode).max()
    )
    assert compute_max_torsion_change(atomic_numbers, positions, displaced_positions) > 0.4
    bond_slice = slice(len(coordinates.bonds))
    assert coordinates.evaluate_geometry(displaced_positions).values[bond_slice] == pytest.approx(
        geometry.values[bond_slice], abs=2e-3
    )


def test_nearly_planar_molecule_is_made_exactly_planar():
    atoms = molecule("C4H4S")
    noisy_positions = atoms.positions / BOHR_ANGSTROM + np.random.default_rng(0).normal(
        scale=0.01, size=(9, 3)
    )
    positions, mirror = get_standard_orientation(
        atoms.numbers, Rotation.random(random_state=0).apply(noisy_positions)
    )
    assert mirror.permutation == tuple(range(9))
    assert not positions[:, 2].any()
    assert compute_rmsd(positions, noisy_positions) < 0.02


def test_standard_orientation_preserves_chirality_and_finds_no_mirror_plane():
    atomic_numbers, positions, mirror = build_oriented_molecule("C[C@H](F)Cl")
    assert mirror is None
    for seed in range(5):
        rotated_positions = Rotation.random(random_state=seed).apply(positions)
        assert compute_rmsd(get_standard_orientation(atomic_numbers, rotated_positions)[0], positions) < 1e-5
    assert compute_rmsd(-positions, positions) > 0.5


@pytest.mark.parametrize("smiles", ["CC#N", "CCl"])
def test_mirror_plane_of_symmetric_top_is_found_in_any_orientation(smiles):
    atomic_numbers, positions, _ = build_oriented_molecule(smiles)
    for seed in range(4):
        rotated_positions = Rotation.random(random_state=seed).apply(positions)
        assert get_standard_orientation(atomic_numbers, rotated_positions)[1] is not None


def test_soft_gradient_of_long_chain_round_trips_through_internal_coordinates():
    atom_indices = np.arange(60)
    positions = np.column_stack([2.4 * atom_indices, 1.6 * (atom_indices % 2), 0 * atom_indices])
    geometry = InternalCoordinates(np.full(60, 6), positions).evaluate_geometry(positions)
    bending_gradient = geometry.remove_rigid_motion(np.outer((atom_indices - 30) ** 2, [0, 0, 1e-6]))
    assert geometry.to_cartesian_gradient(geometry.to_internal_gradient(bending_gradient)) == pytest.approx(
        bending_gradient, abs=1e-6
    )


def build_bent_alkyne():
    """Build H2C-C≡C-H with bends of 18° and -30°, as in an anion."""
    bond_angles = np.radians([0, 18, -12])
    chain_positions = np.cumsum(
        [[2.6], [2.3], [2.0]] * np.column_stack([np.cos(bond_angles), np.sin(bond_angles), 0 * bond_angles]),
        axis=0,
    )
    return np.array([6, 6, 6, 1, 1, 1]), np.vstack(
        [[0, 0, 0], chain_positions, [-1, 1.2, 1.3], [-1, -1.3, -1.2]]
    )


def test_coordinates_of_bent_alkyne_span_axial_rotation():
    atomic_numbers, positions = build_bent_alkyne()
    geometry = InternalCoordinates(atomic_numbers, positions).evaluate_geometry(positions)
    assert np.linalg.matrix_rank(geometry.wilson_matrix, tol=1e-2) == positions.size - 6


def test_step_along_unspanned_motion_is_bounded_by_trust_radius(monkeypatch):
    monkeypatch.setattr("qcflow.geometry.internal_coordinates._SINGULAR_ANGLE_RAD", np.radians(155))
    atomic_numbers, positions = build_bent_alkyne()
    initial_geometry = InternalCoordinates(atomic_numbers, positions).evaluate_geometry(positions)
    force = 1e-4 * initial_geometry.remove_rigid_motion(np.outer(np.arange(6) == 3, [0, 0, 1.0]))

    def compute_linear_energy(geometry):
        return -np.abs(geometry.positions - positions).max(), -force

    final_geometry = minimize_energy(
        compute_linear_energy, initial_geometry, tolerance=1e-9, trust_radius=0.1
    ).geometry
    assert (
        np.abs(
            initial_geometry.coordinates.compute_difference(final_geometry.values, initial_geometry.values)
        ).max()
        < 0.2
    )
