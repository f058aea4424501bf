"""Geometry optimisation in which each DFT step goes to the surrogate's minimum within a trust radius."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from qcflow.engines.base import TIGHT_SCF_TOLERANCE, Engine, compute_size_factor
from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.quasi_newton import MinimizationResult, minimize_energy
from qcflow.geometry.symmetry import SymmetryOperation, find_symmetry_operations, symmetrize_vectors
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.geometric_optimizer import relax_with_geometric
from qcflow.relax.reaction import ReactionMonitor, StepCallback
from qcflow.relax.surrogate import GradientHistory, SurrogateModel, create_xtb_model

# A point is converged when it meets all three thresholds.
MAX_GRADIENT_EH_BOHR = 2e-4
_MAX_ENERGY_DECREASE_EH = 4e-7  # predicted energy change, per 16 atoms
_MAX_LAMBDA_ERROR_EH = 2e-5  # λ is first order in the geometry error, so soft modes need a separate test

_ENERGY_NOISE_EH = 3e-9
_SMALL_ENERGY_CHANGE_EH = 3e-5
_INITIAL_TRUST_RADIUS = 0.35  # bohr or radians
_MAX_TRUST_RADIUS = 0.7  # bohr or radians
_MIN_TRUST_RADIUS = 2e-4  # bohr or radians
_MIN_RETRY_STEP_SIZE = 0.02  # bohr or radians; an SCF failure after a shorter step is raised
_MAX_HISTORY_LENGTH = 12
# Relative to the largest gradient component. A smaller asymmetry may come from the initial geometry.
_SYMMETRY_BREAKING_FRACTION = 0.03


@dataclass(frozen=True)
class StationaryPoint:
    scf_result: ScfResult
    gradient: np.ndarray
    step_count: int
    optimiser: Literal["guided", "geometric"]
    gradient_histories: tuple[GradientHistory, ...]  # samples of the DFT gradient minus the xTB gradient


def relax_geometry(
    engine: Engine,
    initial_state: ScfResult,
    max_steps: int,
    checkpoint: Checkpoint,
    *,
    gradient_histories: Sequence[GradientHistory] = (),
    step_callback: StepCallback = lambda positions: None,
    keep_symmetry: bool = False,
) -> StationaryPoint:
    """Relax `initial_state` to a stationary point, preserving its electronic state and mirror plane.

    `keep_symmetry` also preserves its other symmetry operations until the gradient breaks them. Steps stored
    in `checkpoint` are not recomputed. Raise CalculationError if `max_steps` do not suffice.
    """
    symmetry_operations = (
        find_symmetry_operations(engine.atomic_numbers, initial_state.positions) if keep_symmetry else []
    )
    optimizer = SurrogateOptimizer(
        engine, initial_state, checkpoint, tuple(gradient_histories), symmetry_operations
    )
    fallback_section = checkpoint.get_section("fallback")
    max_surrogate_steps = math.ceil(2 * max_steps / 3)
    with ReactionMonitor(step_callback) as reaction_monitor:
        if fallback_section.load_scf_result() is None and optimizer.run_optimization(
            max_surrogate_steps, reaction_monitor
        ):
            return StationaryPoint(
                optimizer.best_state,
                optimizer.gradient,
                optimizer.step_count,
                "guided",
                optimizer.gradient_histories,
            )
        scf_result, gradient, fallback_step_count = relax_with_geometric(
            engine, optimizer.best_state, max_steps - optimizer.step_count, fallback_section, reaction_monitor
        )
        if gradient is None:
            raise CalculationError("optimisation", f"the geometry did not converge in {max_steps} steps")
        return StationaryPoint(
            scf_result,
            gradient,
            optimizer.step_count + fallback_step_count,
            "geometric",
            tuple(gradient_histories),
        )


class SurrogateError(Exception):
    """xTB failed for this molecule, so the surrogate cannot be evaluated."""


class SurrogateOptimizer:
    """Trust-radius optimiser on `SurrogateModel`, which saves its state in `checkpoint` after each step."""

    def __init__(
        self,
        engine: Engine,
        initial_state: ScfResult,
        checkpoint: Checkpoint,
        earlier_histories: tuple[GradientHistory, ...],
        symmetry_operations: list[SymmetryOperation],
    ) -> None:
        self._engine = engine
        self._checkpoint = checkpoint
        self._earlier_histories = earlier_histories
        self._symmetry_operations = symmetry_operations
        self._is_symmetry_preserved = (
            checkpoint["is_symmetry_preserved"]
            if "step_count" in checkpoint
            else np.ones(len(symmetry_operations), bool)
        )
        self.best_state = checkpoint.load_scf_result() or initial_state
        if "step_count" in checkpoint:
            self.gradient = checkpoint["gradient"]
            self._gradient_history = checkpoint["gradient_history"]
            self.step_count = int(checkpoint["step_count"])
            self._trust_radius = float(checkpoint["trust_radius"])
        else:
            self.gradient = np.zeros_like(initial_state.positions)
            self._gradient_history = np.empty((0, 2, *initial_state.positions.shape))
            self.step_count = 0
            self._trust_radius = _INITIAL_TRUST_RADIUS

    @property
    def gradient_histories(self) -> tuple[GradientHistory, ...]:
        return (*self._earlier_histories, self._gradient_history)

    def run_optimization(self, max_steps: int, reaction_monitor: ReactionMonitor) -> bool:
        """Take up to `max_steps` DFT steps, and return whether the optimisation converged."""
        try:
            if not self.step_count:
                self._record_step(
                    self.best_state, self._engine.compute_gradient(self.best_state), is_accepted=True
                )
            while True:
                reaction_monitor.observe_step(self.best_state.positions)
                proposal, step_size, is_converged = self._propose_step()
                if is_converged:
                    return True
                if self.step_count >= max_steps or self._trust_radius < _MIN_TRUST_RADIUS:
                    return False
                self._try_step(proposal, step_size)
        except (SurrogateError, np.linalg.LinAlgError):
            return False

    def _propose_step(self) -> tuple[MinimizationResult, float, bool]:
        """Return the surrogate's minimum, the step size to it, and whether `best_state` is converged."""
        best_state = self.best_state
        atomic_numbers = self._engine.atomic_numbers
        # A new xTB calculator for each step makes a resumed optimisation take identical steps.
        surrogate = SurrogateModel(
            create_xtb_model(atomic_numbers, best_state.charge), self.gradient_histories
        )
        reference_geometry = surrogate.reference_geometry
        try:
            proposal = minimize_energy(
                surrogate,
                reference_geometry,
                tolerance=_ENERGY_NOISE_EH / 3,
                relative_tolerance=1e-4,
                trust_radius=self._trust_radius,
                symmetry_operations=[
                    best_state.mirror,
                    *compress(self._symmetry_operations, self._is_symmetry_preserved),
                ],
                max_steps=60,
            )
        except CalculationError as error:
            raise SurrogateError from error
        step_size = float(
            np.abs(
                reference_geometry.coordinates.compute_difference(
                    proposal.geometry.values, reference_geometry.values
                )
            ).max()
        )
        is_converged = (
            best_state.residual < TIGHT_SCF_TOLERANCE
            and np.abs(reference_geometry.remove_rigid_motion(self.gradient)).max() < MAX_GRADIENT_EH_BOHR
            and proposal.energy_decrease < _MAX_ENERGY_DECREASE_EH * compute_size_factor(len(atomic_numbers))
            and (
                proposal.energy_decrease < _ENERGY_NOISE_EH
                or self._estimate_lambda_error(proposal) < _MAX_LAMBDA_ERROR_EH
            )
        )
        return proposal, step_size, bool(is_converged)

    def _estimate_lambda_error(self, proposal: MinimizationResult) -> float:
        """Estimate with xTB the largest change of a vertical energy gap over the proposed step, in Eh."""
        positions = self.best_state.positions
        charge = self.best_state.charge
        state_gradient = self._compute_xtb_gradient(positions, charge)
        gap_gradients = [
            self._compute_xtb_gradient(positions, other_charge) - state_gradient
            for other_charge in ((0,) if charge else (1, -1))
        ]
        return max(
            abs(np.vdot(gap_gradient, proposal.geometry.positions - positions))
            for gap_gradient in gap_gradients
        )

    def _try_step(self, proposal: MinimizationResult, step_size: float) -> None:
        """Evaluate `proposal` with DFT, accept or reject it, and update the trust radius."""
        best_state = self.best_state
        # Far from the minimum, a loosely converged gradient is sufficient.
        scf_tolerance = max(TIGHT_SCF_TOLERANCE, min(0.05 * np.abs(self.gradient).max(), 2e-3))
        if proposal.energy_decrease < 2e-5:
            # Along a very soft mode, the gradient error at the default SCF tolerance is significant.
            scf_tolerance = (
                TIGHT_SCF_TOLERANCE
                if proposal.energy_decrease > _MAX_ENERGY_DECREASE_EH
                else TIGHT_SCF_TOLERANCE / 4
            )
        try:
            trial_state = self._engine.run_scf(
                proposal.geometry.positions,
                best_state.charge,
                guess=best_state,
                mirror=best_state.mirror,
                tolerance=scf_tolerance,
            )
        except CalculationError:
            if step_size < _MIN_RETRY_STEP_SIZE:
                raise
            # After a shorter step, the orbitals of `best_state` are a better initial guess.
            self._trust_radius = min(step_size, self._trust_radius) / 4
            return
        gradient = self._engine.compute_gradient(trial_state)
        energy_decrease = best_state.energy - trial_state.energy
        if abs(energy_decrease) < _SMALL_ENERGY_CHANGE_EH:
            # For a short step, integrating the gradients is more accurate than subtracting the energies.
            trial_geometry = proposal.geometry
            best_geometry = trial_geometry.coordinates.evaluate_geometry(best_state.positions)
            mean_gradient = (
                best_geometry.to_internal_gradient(self.gradient)
                + trial_geometry.to_internal_gradient(gradient)
            ) / 2
            energy_decrease = mean_gradient @ trial_geometry.coordinates.compute_difference(
                best_geometry.values, trial_geometry.values
            )
        energy_noise = 3 * max(best_state.residual, trial_state.residual) ** 2 + 10 * _ENERGY_NOISE_EH
        if energy_decrease < -energy_noise or step_size < 1e-6:
            self._trust_radius = step_size / 3
        elif energy_decrease < 0.25 * proposal.energy_decrease - energy_noise:
            self._trust_radius = step_size / 2
        elif energy_decrease > 0.6 * proposal.energy_decrease - energy_noise:
            self._trust_radius = min(max(self._trust_radius, 2 * step_size), _MAX_TRUST_RADIUS)
        self._record_step(trial_state, gradient, is_accepted=energy_decrease >= -energy_noise)

    def _record_step(self, scf_result: ScfResult, gradient: np.ndarray, is_accepted: bool) -> None:
        gradient_correction = gradient - self._compute_xtb_gradient(scf_result.positions, scf_result.charge)
        # A rejected point is still used in the fit, but the best point must remain last.
        insertion_index = len(self._gradient_history) - (not is_accepted)
        self._gradient_history = np.insert(
            self._gradient_history, insertion_index, [scf_result.positions, gradient_correction], axis=0
        )[-_MAX_HISTORY_LENGTH:]
        self.step_count += 1
        if is_accepted:
            self.best_state = scf_result
            self.gradient = gradient
            self._release_broken_symmetry()
        self._checkpoint.write_entries(
            self.best_state,
            gradient=self.gradient,
            gradient_history=self._gradient_history,
            step_count=self.step_count,
            trust_radius=self._trust_radius,
            is_symmetry_preserved=self._is_symmetry_preserved,
        )

    def _release_broken_symmetry(self) -> None:
        """Release the symmetry operations that a Jahn-Teller force breaks, ignoring rounding noise."""
        gradient = self.gradient
        threshold = max(
            MAX_GRADIENT_EH_BOHR,
            self.best_state.residual,
            _SYMMETRY_BREAKING_FRACTION * np.abs(gradient).max(),
        )
        asymmetries = [
            np.abs(gradient - symmetrize_vectors(gradient, operation)).max()
            for operation in self._symmetry_operations
        ]
        self._is_symmetry_preserved = self._is_symmetry_preserved & (np.array(asymmetries) < threshold)

    def _compute_xtb_gradient(self, positions: np.ndarray, charge: int) -> np.ndarray:
        try:
            return create_xtb_model(self._engine.atomic_numbers, charge).compute_energy_and_gradient(
                positions
            )[1]
        except CalculationError as error:
            raise SurrogateError from error
