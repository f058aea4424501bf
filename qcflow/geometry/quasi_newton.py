"""Quasi-Newton minimisation of a low-cost energy function, in internal coordinates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qcflow.geometry.internal_coordinates import InternalGeometry
from qcflow.geometry.symmetry import SymmetryOperation, impose_symmetry

EnergyFunction = Callable[[InternalGeometry], tuple[float, np.ndarray]]

_MAX_STEP_SIZE = 0.4  # bohr or radians, in any one coordinate


@dataclass(frozen=True)
class MinimizationResult:
    geometry: InternalGeometry
    energy: float
    energy_decrease: float  # initial energy minus final energy
    hessian: np.ndarray  # in internal coordinates, after the BFGS updates


def minimize_energy(
    energy_function: EnergyFunction,
    initial_geometry: InternalGeometry,
    *,
    tolerance: float,
    relative_tolerance: float = 0.0,
    trust_radius: float = np.inf,
    hessian: np.ndarray | None = None,
    symmetry_operations: Sequence[SymmetryOperation | None] = (),
    max_steps: int = 200,
) -> MinimizationResult:
    """Minimise `energy_function` from `initial_geometry`.

    Stop when the predicted energy decrease is below `tolerance` plus `relative_tolerance` times the decrease
    so far, or when an internal coordinate has changed by about `trust_radius`.
    """
    coordinates = initial_geometry.coordinates
    if hessian is None:
        hessian = np.diag(coordinates.force_constants)
    geometry = initial_geometry
    step_size_limit = _MAX_STEP_SIZE
    energy, gradient = energy_function(geometry)
    initial_energy = energy

    def try_step(step: np.ndarray, allowed_step_size: float) -> InternalGeometry | None:
        """Return the geometry after `step`; None if a coordinate changes by `2 * allowed_step_size`.

        The overshoot is unbounded along a motion that the internal coordinates barely span.
        """
        positions = impose_symmetry(geometry.apply_step(step), symmetry_operations)
        new_geometry = coordinates.evaluate_geometry(positions)
        actual_step_size = np.abs(coordinates.compute_difference(new_geometry.values, geometry.values)).max()
        return new_geometry if actual_step_size < 2 * allowed_step_size else None

    for step_index in range(max_steps):
        step = impose_symmetry(geometry.compute_newton_step(hessian, gradient), symmetry_operations)
        predicted_decrease = -0.5 * np.vdot(step, gradient)
        if step_index and predicted_decrease < tolerance + relative_tolerance * (initial_energy - energy):
            # The final step is small enough to accept without evaluating `energy_function`.
            if final_geometry := try_step(step, _MAX_STEP_SIZE):
                geometry = final_geometry
                energy = energy - predicted_decrease
            break
        remaining_radius = (
            trust_radius
            - np.abs(coordinates.compute_difference(geometry.values, initial_geometry.values)).max()
        )
        if remaining_radius < 0.05 * trust_radius or step_size_limit < 1e-4:
            break
        step_size = np.abs(geometry.wilson_matrix @ step.ravel()).max()
        allowed_step_size = min(step_size_limit, remaining_radius)
        trial_geometry = try_step(
            step * allowed_step_size / max(step_size, allowed_step_size), allowed_step_size
        )
        if trial_geometry is None:
            step_size_limit = min(step_size, allowed_step_size) / 3
            continue
        trial_energy, trial_gradient = energy_function(trial_geometry)
        hessian = _apply_damped_bfgs_update(
            hessian,
            coordinates.compute_difference(trial_geometry.values, geometry.values),
            trial_geometry.to_internal_gradient(trial_gradient) - geometry.to_internal_gradient(gradient),
        )
        if trial_energy > energy + 1e-7:
            step_size_limit = min(step_size, allowed_step_size) / 3
            continue
        geometry = trial_geometry
        energy = trial_energy
        gradient = trial_gradient
        step_size_limit = min(2 * step_size_limit, _MAX_STEP_SIZE)
    return MinimizationResult(geometry, energy, initial_energy - energy, hessian)


def _apply_damped_bfgs_update(
    hessian: np.ndarray, step: np.ndarray, gradient_change: np.ndarray
) -> np.ndarray:
    """Return the updated Hessian. Powell's damping keeps it positive definite at negative curvature."""
    predicted_gradient_change = hessian @ step
    predicted_curvature = step @ predicted_gradient_change
    actual_curvature = step @ gradient_change
    if predicted_curvature < 1e-13:
        return hessian
    if actual_curvature < 0.2 * predicted_curvature:
        damping_factor = 0.8 * predicted_curvature / (predicted_curvature - actual_curvature)
        gradient_change = damping_factor * gradient_change + (1 - damping_factor) * predicted_gradient_change
    return (
        hessian
        + np.outer(gradient_change, gradient_change) / (step @ gradient_change)
        - np.outer(predicted_gradient_change, predicted_gradient_change) / predicted_curvature
    )
