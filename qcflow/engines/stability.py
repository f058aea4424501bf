"""Internal stability analysis of an unrestricted state. It needs only Fock builds, not a response."""

from typing import Any

import numpy as np
from scipy.linalg import expm, expm_frechet
from scipy.optimize import minimize

from qcflow.engines.scf import Orbitals, enable_incremental_fock

_DIFFERENCE_STEP_RAD = 0.01
_DESCENT_STEP_RAD = 0.3
_MAX_DAVIDSON_ITERATIONS = 30
_MAX_DESCENT_EVALUATIONS = 60
_RESIDUAL_TOLERANCE_EH = 2e-3
_NEGATIVE_EIGENVALUE_EH = -5e-4  # at -2e-3, the descent lowers nitrobenzene's cation by 10 meV
_MIN_GAP_EH = 0.02


def descend_instability(mf: Any, orbitals: Orbitals, mo_energy: np.ndarray) -> np.ndarray | None:
    """Return `mo_coeff` near the minimum along a negative mode of the orbital Hessian; None if stable."""
    surface = _OrbitalSurface(mf, orbitals, mo_energy)
    with enable_incremental_fock(mf):
        eigenvalue, eigenvector = _find_lowest_mode(surface)
        if eigenvalue > _NEGATIVE_EIGENVALUE_EH:
            return None
        # DIIS would return to the saddle point, so the energy is minimised directly.
        scale = np.sqrt(2 * np.maximum(surface.gaps, _MIN_GAP_EH))

        def evaluate_scaled_angles(scaled_angles: np.ndarray) -> tuple[float, np.ndarray]:
            energy, gradient = surface.compute_energy_and_gradient(scaled_angles / scale)
            return energy, gradient / scale

        options = {"maxfun": _MAX_DESCENT_EVALUATIONS, "ftol": 0, "gtol": 1e-4}
        initial_angles = _DESCENT_STEP_RAD * eigenvector * scale
        minimum = minimize(
            evaluate_scaled_angles, initial_angles, jac=True, method="L-BFGS-B", options=options
        )
    return surface.rotate_orbitals(minimum.x / scale)


class _OrbitalSurface:
    """The energy as a function of the rotation angles between occupied and virtual orbitals."""

    def __init__(self, mf: Any, orbitals: Orbitals, mo_energy: np.ndarray) -> None:
        self._mf = mf
        self._hcore = mf.get_hcore()
        self._mo_coeff, self._mo_occ = orbitals
        # Axes: spin, virtual orbital, occupied orbital.
        self._is_rotation = (self._mo_occ[:, :, None] == 0) & (self._mo_occ[:, None] > 0)
        self.gaps = (mo_energy[:, :, None] - mo_energy[:, None])[self._is_rotation]

    def rotate_orbitals(self, angles: np.ndarray) -> np.ndarray:
        return self._mo_coeff @ expm(self._make_generators(angles))

    def compute_local_gradient(self, angles: np.ndarray) -> np.ndarray:
        """Compute the virtual-occupied Fock elements: half the gradient, to first order in `angles`."""
        rotated_coeff = self.rotate_orbitals(angles)
        return (rotated_coeff.transpose(0, 2, 1) @ self._build_fock(rotated_coeff)[1] @ rotated_coeff)[
            self._is_rotation
        ]

    def compute_energy_and_gradient(self, angles: np.ndarray) -> tuple[float, np.ndarray]:
        rotated_coeff = self.rotate_orbitals(angles)
        energy, fock = self._build_fock(rotated_coeff)
        rotation_gradients = (
            2 * self._mo_coeff.transpose(0, 2, 1) @ fock @ rotated_coeff * self._mo_occ[:, None]
        )
        spin_blocks = zip(self._make_generators(angles), rotation_gradients, strict=True)
        generator_gradients = np.array(
            [expm_frechet(generator.T, gradient)[1] for generator, gradient in spin_blocks]
        )
        return energy, (generator_gradients - generator_gradients.transpose(0, 2, 1))[self._is_rotation]

    def _make_generators(self, angles: np.ndarray) -> np.ndarray:
        lower_triangle = np.zeros(self._is_rotation.shape)
        lower_triangle[self._is_rotation] = angles
        return lower_triangle - lower_triangle.transpose(0, 2, 1)

    def _build_fock(self, mo_coeff: np.ndarray) -> tuple[float, np.ndarray]:
        mf = self._mf
        dm = mf.make_rdm1(mo_coeff, self._mo_occ)
        veff = mf.get_veff(mf.mol, dm)
        return float(mf.energy_tot(dm, self._hcore, veff)), self._hcore + np.asarray(veff)


def _find_lowest_mode(surface: _OrbitalSurface) -> tuple[float, np.ndarray]:
    """Find the lowest eigenpair of the orbital Hessian by Davidson's method with finite differences.

    The eigenvalue is on the scale of an orbital energy gap.
    """
    gaps = surface.gaps
    gradient = surface.compute_local_gradient(np.zeros_like(gaps))
    # Random signs include every symmetry, and the weights favour the frontier orbitals.
    trial_vector = np.random.default_rng(0).choice([-1, 1], len(gaps)) / np.maximum(gaps, _MIN_GAP_EH) ** 2
    basis = hessian_products = np.empty((0, len(gaps)))
    for _ in range(min(_MAX_DAVIDSON_ITERATIONS, len(gaps))):
        trial_vector -= basis @ trial_vector @ basis
        basis = np.vstack([basis, trial_vector / np.linalg.norm(trial_vector)])
        gradient_change = surface.compute_local_gradient(_DIFFERENCE_STEP_RAD * basis[-1]) - gradient
        hessian_products = np.vstack([hessian_products, gradient_change / _DIFFERENCE_STEP_RAD])
        ritz_values, ritz_vectors = np.linalg.eigh(
            (basis @ hessian_products.T + hessian_products @ basis.T) / 2
        )
        eigenvalue = float(ritz_values[0])
        eigenvector = ritz_vectors[:, 0] @ basis
        residual = ritz_vectors[:, 0] @ hessian_products - eigenvalue * eigenvector
        if np.linalg.norm(residual) < _RESIDUAL_TOLERANCE_EH:
            break
        trial_vector = residual / np.maximum(gaps - eigenvalue, _MIN_GAP_EH)
    return eigenvalue, eigenvector
