"""The xTB Hessian at a DFT stationary point, which preconditions the search for imaginary modes."""

from itertools import zip_longest

import numpy as np
from scipy.linalg import block_diag

from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.internal_coordinates import InternalCoordinates
from qcflow.geometry.symmetry import MirrorPlane, compute_rigid_motions
from qcflow.relax.surrogate import SurrogateModel, create_xtb_model

_FINITE_DIFFERENCE_STEP_BOHR = 0.002


def build_vibrational_bases(
    positions: np.ndarray, masses: np.ndarray, mirror: MirrorPlane | None
) -> list[np.ndarray]:
    """Build orthonormal mass-weighted vibrational bases: symmetric under `mirror`, then antisymmetric."""
    rigid_motions = compute_rigid_motions(positions, masses)
    projectors = [np.eye(positions.size) - rigid_motions @ rigid_motions.T]
    if mirror:
        reflected_projector = np.array(
            [mirror.transform_vectors(row.reshape(-1, 3)).ravel() for row in projectors[0]]
        )
        projectors = [(projectors[0] + reflected_projector) / 2, (projectors[0] - reflected_projector) / 2]
    return [
        eigenvectors[:, eigenvalues > 0.5]
        for eigenvalues, eigenvectors in map(np.linalg.eigh, projectors)
        if eigenvalues.max() > 0.5
    ]


def orient_modes(modes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Give each column a pseudo-random sign that depends on neither rounding nor the signs of the axes.

    The sign of an eigenvector varies between machines, and would determine which minimum an ion reaches.
    """
    generator = np.random.default_rng(0)
    moments = (generator.normal(size=len(positions)) @ positions).round(6)
    reference = generator.normal(size=positions.shape) * np.where(moments < 0, -1, 1)
    return modes * np.copysign(1, reference.ravel() @ modes)


def compute_model_hessian(atomic_numbers: np.ndarray, scf_result: ScfResult) -> np.ndarray:
    """Compute the Cartesian xTB Hessian, with the xTB gradient cancelled in internal coordinates.

    If xTB fails, return the Hessian of the empirical force constants of the internal coordinates.
    """
    positions = scf_result.positions
    geometry = InternalCoordinates(atomic_numbers, positions).evaluate_geometry(positions)
    force_field_hessian = (
        geometry.wilson_matrix.T * geometry.coordinates.force_constants @ geometry.wilson_matrix
    )
    # Step along approximate normal modes, so that a stiff mode's error does not dominate a soft mode.
    bases = build_vibrational_bases(positions, np.ones(len(atomic_numbers)), scf_result.mirror)
    modes_by_symmetry = [
        orient_modes(basis @ np.linalg.eigh(basis.T @ force_field_hessian @ basis)[1], positions)
        for basis in bases
    ]
    # The two symmetry blocks do not couple, so one step covers a mode of each.
    mode_pairs = zip_longest(
        *(block_modes.T for block_modes in modes_by_symmetry), fillvalue=np.zeros(positions.size)
    )
    steps = [_FINITE_DIFFERENCE_STEP_BOHR * np.sum(mode_pair, axis=0) for mode_pair in mode_pairs]
    try:
        xtb = create_xtb_model(atomic_numbers, scf_result.charge)
        surrogate = SurrogateModel(
            xtb, [np.array([[positions, -xtb.compute_energy_and_gradient(positions)[1]]])]
        )
        reference_gradient = surrogate(surrogate.reference_geometry)[1]
        displaced_geometries = (
            geometry.coordinates.evaluate_geometry(positions + step.reshape(-1, 3)) for step in steps
        )
        hessian_products = (
            np.array(
                [
                    (surrogate(displaced_geometry)[1] - reference_gradient).ravel()
                    for displaced_geometry in displaced_geometries
                ]
            )
            / _FINITE_DIFFERENCE_STEP_BOHR
        )
    except CalculationError:
        return force_field_hessian
    # Each coupling is taken from the softer of its two steps.
    upper_triangle = np.triu(
        block_diag(
            *(hessian_products[: block_modes.shape[1]] @ block_modes for block_modes in modes_by_symmetry)
        )
    )
    all_modes = np.hstack(modes_by_symmetry)
    return all_modes @ (upper_triangle + np.triu(upper_triangle, 1).T) @ all_modes.T
