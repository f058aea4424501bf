"""Hessian-vector products from finite differences of DFT gradients, in the basis of xTB's normal modes.

Each mode is scaled to unit curvature. In that basis the DFT Hessian is close to the identity and an
instability is an outlying eigenvalue, which a Krylov search finds in two or three steps regardless of its xTB
curvature. Modes that are symmetric and antisymmetric under a mirror plane do not couple, so one gradient
yields a product in each symmetry block.
"""

import numpy as np
from ase.data import atomic_masses

from qcflow.engines.base import TIGHT_SCF_TOLERANCE, Engine
from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.symmetry import symmetrize_vectors
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.model_hessian import build_vibrational_bases, compute_model_hessian, orient_modes
from qcflow.relax.optimizer import StationaryPoint
from qcflow.relax.surrogate import create_xtb_model
from qcflow.units import CURVATURE_CM, HARTREE_EV

_MIN_SCALING_WAVENUMBER_CM = 80.0  # lower bound on a mode's wavenumber, for scaling only
_MIN_STABLE_SCALED_CURVATURE = 0.6  # a direction with a higher scaled curvature is considered stable
_SMALL_GAP_EH = 1.65 / HARTREE_EV
_SCALED_STEP_SIZE = 0.02  # in scaled modes: an energy increase of 2e-4 Eh
_RELATIVE_SCF_TOLERANCE = 0.04  # a probe's SCF tolerance, relative to its step size
_MAX_STEP_BOHR = 0.06


class _SymmetryBlock:
    """The scaled modes of one symmetry, with the trial vectors and their DFT Hessian-vector products."""

    def __init__(self, curvatures: np.ndarray, modes: np.ndarray, masses: np.ndarray) -> None:
        self._curvature_scales = np.abs(curvatures) + (_MIN_SCALING_WAVENUMBER_CM / CURVATURE_CM) ** 2
        self.modes = modes / np.sqrt(self._curvature_scales) / np.sqrt(masses.repeat(3))[:, None]
        self.model_curvatures = curvatures / self._curvature_scales
        self.trial_vectors = np.empty((len(curvatures), 0))
        self.hessian_products = np.empty((len(curvatures), 0))

    def propose_direction(self, noise_cm: float) -> tuple[np.ndarray, bool]:
        """Return the next trial vector (zero if none remains), and whether the block may be unstable."""
        trial_vectors = self.trial_vectors
        mode_count = len(self.model_curvatures)
        if trial_vectors.shape[1] == mode_count:
            return np.zeros(mode_count), False
        # Every mode contributes, so that symmetry excludes none. Soft and xTB-unstable modes dominate.
        initial_direction = (self._curvature_scales.min() / self._curvature_scales) ** 0.5 * np.where(
            self.model_curvatures < 0, 2.0, 1.0
        )
        if not trial_vectors.size:
            return initial_direction / np.linalg.norm(initial_direction), True

        # Update the xTB Hessian so that it is exact on the trial vectors.
        model_error = self.hessian_products - self.model_curvatures[:, None] * trial_vectors
        hessian_update = (model_error - trial_vectors @ (trial_vectors.T @ model_error) / 2) @ trial_vectors.T
        # After this shift, an eigenvalue is negative only for an imaginary mode beyond `noise_cm`.
        noise_shift = (noise_cm / CURVATURE_CM) ** 2 / self._curvature_scales
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.diag(self.model_curvatures + noise_shift) + hessian_update + hessian_update.T
        )
        complement_projector = np.eye(mode_count) - trial_vectors @ trial_vectors.T
        complement_norms = np.linalg.norm(complement_projector @ eigenvectors, axis=0)
        # An eigenvalue's uncertainty grows with its eigenvector's norm outside the trial subspace.
        stability_margins = eigenvalues - _MIN_STABLE_SCALED_CURVATURE * np.minimum(
            1.5 * complement_norms, 1.0
        )
        target_vector = eigenvectors[:, np.where(complement_norms > 0.05, stability_margins, np.inf).argmin()]
        direction = complement_projector @ target_vector * np.copysign(1, target_vector @ initial_direction)
        may_be_unstable = (
            stability_margins.min() < 0 and stability_margins[complement_norms > 0.05].min() < 0
        ) or eigenvalues[0] < 0
        return direction / np.linalg.norm(direction), bool(may_be_unstable)

    def compute_vibrations(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the wavenumbers and Cartesian modes in the subspace of the trial vectors."""
        # Orthonormalise the trial vectors in the mass-weighted metric.
        basis = np.linalg.inv(
            np.linalg.cholesky(self.trial_vectors.T / self._curvature_scales @ self.trial_vectors)
        ).T
        subspace_hessian = basis.T @ self.trial_vectors.T @ self.hessian_products @ basis
        eigenvalues, eigenvectors = np.linalg.eigh((subspace_hessian + subspace_hessian.T) / 2)
        return _to_wavenumbers(eigenvalues), self.modes @ self.trial_vectors @ basis @ eigenvectors


class HessianProbe:
    """Finite-difference products of the DFT Hessian at a stationary point, cached in `checkpoint`.

    `has_shifted_gradients` means that the engine's numerics differ from those of the relaxation, so that
    `stationary_point.gradient` cannot be the reference gradient.
    """

    def __init__(
        self,
        engine: Engine,
        stationary_point: StationaryPoint,
        checkpoint: Checkpoint,
        *,
        use_central_differences: bool = False,
        has_shifted_gradients: bool = False,
    ) -> None:
        self._engine = engine
        self._stationary_point = stationary_point
        self._checkpoint = checkpoint
        self._use_central_differences = use_central_differences
        self._has_shifted_gradients = has_shifted_gradients
        self._positions = positions = stationary_point.scf_result.positions
        self.has_small_gap = _has_small_gap(stationary_point.scf_result)
        self.probe_count = 0
        if "hessian" not in checkpoint:
            checkpoint.write_entries(
                hessian=compute_model_hessian(engine.atomic_numbers, stationary_point.scf_result)
            )
        masses = atomic_masses[engine.atomic_numbers]
        mass_weighted_hessian = checkpoint["hessian"] / np.sqrt(np.outer(masses.repeat(3), masses.repeat(3)))
        self.blocks = []
        for basis in build_vibrational_bases(positions, masses, stationary_point.scf_result.mirror):
            curvatures, modes = np.linalg.eigh(basis.T @ mass_weighted_hessian @ basis)
            self.blocks.append(_SymmetryBlock(curvatures, orient_modes(basis @ modes, positions), masses))

    def apply_hessian(self, directions: list[np.ndarray]) -> None:
        """Multiply the DFT Hessian with one direction per symmetry block, and store the products."""
        if self._can_infer_reference_gradient:
            directions = [0 * directions[0], directions[1]]
        displacement = sum(
            block.modes @ direction for block, direction in zip(self.blocks, directions, strict=True)
        )
        step_size = min(_SCALED_STEP_SIZE, _MAX_STEP_BOHR / np.abs(displacement).max())
        step = step_size * np.reshape(displacement, (-1, 3))
        scf_tolerance = max(TIGHT_SCF_TOLERANCE, _RELATIVE_SCF_TOLERANCE * step_size) / (
            8 if self.has_small_gap else 1
        )
        gradient_change = self._load_or_compute_gradient_change(
            f"probe{self.probe_count}", step, scf_tolerance
        )
        for block, direction in zip(self.blocks, directions, strict=True):
            if direction.any():
                block.trial_vectors = np.column_stack([block.trial_vectors, direction])
                block.hessian_products = np.column_stack(
                    [block.hessian_products, gradient_change.ravel() @ block.modes / step_size]
                )
        self.probe_count += 1

    def compute_vibrations(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the ascending wavenumbers in the trial subspace, and their modes as [mode, atom, 3]."""
        block_vibrations = [block.compute_vibrations() for block in self.blocks if block.trial_vectors.size]
        wavenumbers = np.concatenate([block_wavenumbers for block_wavenumbers, _ in block_vibrations])
        modes = np.hstack([block_modes for _, block_modes in block_vibrations])
        sort_indices = wavenumbers.argsort()
        return wavenumbers[sort_indices], modes.T[sort_indices].reshape(len(sort_indices), -1, 3)

    def compute_wavenumber(self, direction: np.ndarray, section_name: str) -> float:
        """Compute the wavenumber in cm⁻¹ along `direction` [atom, 3]; it is negative if imaginary."""
        step = direction * _MAX_STEP_BOHR / np.abs(direction).max()
        effective_mass = np.vdot(step * atomic_masses[self._engine.atomic_numbers][:, None], step)
        return float(
            _to_wavenumbers(
                np.vdot(step, self._load_or_compute_gradient_change(section_name, step, TIGHT_SCF_TOLERANCE))
                / effective_mass
            )
        )

    def _load_or_compute_gradient_change(
        self, section_name: str, step: np.ndarray, scf_tolerance: float
    ) -> np.ndarray:
        section = self._checkpoint.get_section(section_name)
        # Rounding on another machine can reorder degenerate modes, which changes the step.
        if "step" not in section or not np.allclose(section["step"], step, atol=1e-6):
            section.write_entries(
                step=step, gradient_change=self._compute_gradient_change(step, scf_tolerance)
            )
        return section["gradient_change"]

    def _compute_gradient_change(self, step: np.ndarray, scf_tolerance: float) -> np.ndarray:
        """Compute the part of the gradient change that is odd in `step`."""
        if (
            self._use_central_differences
            or (even_change := self._estimate_even_gradient_change(step)) is None
        ):
            return (
                self._compute_dft_gradient(step, TIGHT_SCF_TOLERANCE / 2)
                - self._compute_dft_gradient(-step, TIGHT_SCF_TOLERANCE / 2)
            ) / 2
        reference_section = self._checkpoint.get_section("reference")
        if (
            self._has_shifted_gradients
            and "gradient" not in reference_section
            and not self._can_infer_reference_gradient
        ):
            stationary_state = self._stationary_point.scf_result
            reference_state = self._engine.run_scf(
                stationary_state.positions,
                stationary_state.charge,
                guess=stationary_state,
                mirror=stationary_state.mirror,
                tolerance=3 * TIGHT_SCF_TOLERANCE,
            )
            reference_section.write_entries(
                reference_state, gradient=self._engine.compute_gradient(reference_state)
            )
        displaced_gradient = self._compute_dft_gradient(step, scf_tolerance) - even_change
        if self._can_infer_reference_gradient:
            reference_section.write_entries(
                gradient=symmetrize_vectors(displaced_gradient, self._stationary_point.scf_result.mirror)
            )
        return displaced_gradient - (
            reference_section["gradient"] if self._has_shifted_gradients else self._stationary_point.gradient
        )

    @property
    def _can_infer_reference_gradient(self) -> bool:
        """Whether this step is antisymmetric, so that its symmetrised gradient is the reference gradient."""
        return self._has_shifted_gradients and len(self.blocks) == 2 and not self.probe_count

    def _estimate_even_gradient_change(self, step: np.ndarray) -> np.ndarray | None:
        """Estimate the part of the gradient change that is even in `step` with xTB; None if xTB fails.

        A Cartesian step stretches bonds at second order, which xTB describes accurately enough.
        """
        xtb = create_xtb_model(self._engine.atomic_numbers, self._stationary_point.scf_result.charge)
        try:
            central_gradient, forward_gradient, backward_gradient = (
                xtb.compute_energy_and_gradient(self._positions + multiplier * step)[1]
                for multiplier in (0, 1, -1)
            )
        except CalculationError:
            return None
        return (forward_gradient + backward_gradient) / 2 - central_gradient

    def _compute_dft_gradient(self, step: np.ndarray, scf_tolerance: float) -> np.ndarray:
        reference_state = (
            self._has_shifted_gradients and self._checkpoint.get_section("reference").load_scf_result()
        ) or self._stationary_point.scf_result
        displaced_state = self._engine.run_scf(
            self._positions + step, reference_state.charge, guess=reference_state, tolerance=scf_tolerance
        )
        return self._engine.compute_gradient(displaced_state)


def _to_wavenumbers(curvatures: np.ndarray) -> np.ndarray:
    return np.sign(curvatures) * np.sqrt(np.abs(curvatures)) * CURVATURE_CM


def _has_small_gap(scf_result: ScfResult) -> bool:
    """Return whether the orbital gap of either spin is below `_SMALL_GAP_EH`.

    A nearby state can then mix in and destabilise a stiff mode, which a loosely converged SCF misses.
    """
    spin_channels = zip(scf_result.mo_energy, scf_result.mo_occ, strict=True)
    gaps = [
        mo_energy[mo_occ == 0].min(initial=np.inf) - mo_energy[mo_occ > 0].max(initial=-np.inf)
        for mo_energy, mo_occ in spin_channels
    ]
    return bool(min(gaps) < _SMALL_GAP_EH)
