"""A surrogate for the DFT potential energy surface: GFN2-xTB with a correction fitted to DFT gradients."""

from collections.abc import Sequence

import numpy as np

from qcflow.engines.xtb import XtbCalculator
from qcflow.geometry.internal_coordinates import InternalCoordinates, InternalGeometry

# Fermi smearing removes the cusps at an ion's xTB state crossings, which need not coincide with DFT's.
_ION_TEMPERATURE_K = 5000.0
# Error model of a gradient change: a relative term per bohr or radian of displacement, and a constant term.
_ANHARMONICITY_ERROR = 2.5
_GRADIENT_NOISE = 2e-4

# Shape [point, 2, atom, 3]: positions on one DFT surface, each with its DFT gradient minus its xTB gradient.
# The last point is the last accepted one.
GradientHistory = np.ndarray


def create_xtb_model(atomic_numbers: np.ndarray, charge: int) -> XtbCalculator:
    return (
        XtbCalculator(atomic_numbers, charge, _ION_TEMPERATURE_K) if charge else XtbCalculator(atomic_numbers)
    )


class SurrogateModel:
    """xTB plus a quadratic correction in internal coordinates.

    Its gradient equals the DFT gradient at the last point of `gradient_histories[-1]`. The earlier histories,
    from other charge states, also enter the fit, because the error of xTB is similar in all of them.
    """

    def __init__(self, xtb: XtbCalculator, gradient_histories: Sequence[GradientHistory]) -> None:
        self._xtb = xtb
        positions, gradient_correction = gradient_histories[-1][-1]
        self._coordinates = InternalCoordinates(xtb.atomic_numbers, positions)
        self.reference_geometry = self._coordinates.evaluate_geometry(positions)
        self._gradient_correction = self.reference_geometry.to_internal_gradient(gradient_correction)
        self._hessian_correction = self._fit_hessian_correction(gradient_histories)

    def __call__(self, geometry: InternalGeometry) -> tuple[float, np.ndarray]:
        energy, gradient = self._xtb.compute_energy_and_gradient(geometry.positions)
        displacement = self._coordinates.compute_difference(geometry.values, self.reference_geometry.values)
        hessian_term = self._hessian_correction @ displacement
        energy_correction = displacement @ (self._gradient_correction + hessian_term / 2)
        gradient_correction = geometry.to_cartesian_gradient(self._gradient_correction + hessian_term)
        return energy + energy_correction, gradient + gradient_correction

    def _fit_hessian_correction(self, gradient_histories: Sequence[GradientHistory]) -> np.ndarray:
        """Fit a symmetric matrix to the gradient changes by ridge regression, scaled by the force constants.

        Noise dominates a short step and anharmonicity a long one, so each step is divided by its error.
        """
        sqrt_force_constants = np.sqrt(self._coordinates.force_constants)
        scaled_steps = [0 * sqrt_force_constants]
        scaled_gradient_changes = [0 * sqrt_force_constants]
        for history in gradient_histories:
            valid_points = [point for point in history if self._coordinates.is_valid_geometry(point[0])]
            if len(valid_points) < 2:
                continue
            final_geometry = self._coordinates.evaluate_geometry(valid_points[-1][0])
            final_correction = final_geometry.to_internal_gradient(valid_points[-1][1])
            for positions, gradient_correction in valid_points[:-1]:
                geometry = self._coordinates.evaluate_geometry(positions)
                displacement = self._coordinates.compute_difference(geometry.values, final_geometry.values)
                relative_error = np.hypot(
                    _ANHARMONICITY_ERROR * np.abs(displacement).max(), history is not gradient_histories[-1]
                )
                total_error = np.hypot(
                    relative_error * np.linalg.norm(displacement * sqrt_force_constants), _GRADIENT_NOISE
                )
                scaled_steps.append(displacement * sqrt_force_constants / total_error)
                gradient_change = geometry.to_internal_gradient(
                    gradient_correction - geometry.to_cartesian_gradient(final_correction)
                )
                scaled_gradient_changes.append(gradient_change / sqrt_force_constants / total_error)
        # Ridge regression for a symmetric matrix is a Sylvester equation, diagonal in this basis.
        eigenvalues, basis = np.linalg.eigh(np.transpose(scaled_steps) @ scaled_steps)
        cross_covariance = (scaled_gradient_changes @ basis).T @ (scaled_steps @ basis)
        return (
            basis
            @ ((cross_covariance + cross_covariance.T) / (eigenvalues[:, None] + eigenvalues + 2))
            @ basis.T
            * np.outer(sqrt_force_constants, sqrt_force_constants)
        )
