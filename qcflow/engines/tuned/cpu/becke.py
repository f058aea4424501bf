"""Becke's partition weights, and their derivatives with respect to the nuclear coordinates."""

import numpy as np

from qcflow.engines.tuned.cpu.workspace import jit_kernel

# A cell is skipped if its weight is below this cut-off at every point of a block.
_WEIGHT_CUTOFF = 1e-10
_GRADIENT_WEIGHT_CUTOFF = 1e-8  # the same cut-off for the gradient


@jit_kernel
def _eval_cell_function(mu: float, adjustment: float) -> tuple[float, float]:
    """Evaluate the cell function of the elliptical coordinate `mu`, and its derivative."""
    value = mu + adjustment * (1.0 - mu * mu)
    derivative = 1.0 - 2.0 * adjustment * mu
    for _ in range(3):
        derivative *= 1.5 * (1.0 - value * value)
        value *= 1.5 - 0.5 * value * value
    return 0.5 * (1.0 - value), -0.5 * derivative


@jit_kernel
def compute_becke_weights(
    points: np.ndarray, positions: np.ndarray, atom_distances: np.ndarray, adjustment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the partition weights and the atom-point distances, both of shape (natm, npoints)."""
    atom_count = len(positions)
    point_count = points.shape[1]
    distance = np.empty((atom_count, point_count))
    weights = np.ones((atom_count, point_count))
    weight_sums = np.zeros(point_count)
    for a in range(atom_count):
        x, y, z = positions[a, 0], positions[a, 1], positions[a, 2]
        for k in range(point_count):
            distance[a, k] = np.sqrt(
                (points[0, k] - x) ** 2 + (points[1, k] - y) ** 2 + (points[2, k] - z) ** 2
            )
    # Nearest atoms first: a few complete cells prove that most of the others are negligible in this block.
    is_complete = np.zeros(atom_count, np.bool_)
    for a in np.argsort(distance[:, point_count // 2] + distance[:, 0] + distance[:, -1]):
        weights_a = weights[a]
        distance_a = distance[a]
        significant_count = 0
        for k in range(point_count):
            significant_count += weights_a[k] > _WEIGHT_CUTOFF * weight_sums[k]
        if not significant_count:
            weights_a.fill(0.0)
            continue
        is_complete[a] = True
        for b in np.flatnonzero(~is_complete):
            inverse_distance = 1.0 / atom_distances[a, b]
            shift = adjustment[a, b]
            weights_b = weights[b]
            distance_b = distance[b]
            for k in range(point_count):
                cell, _ = _eval_cell_function((distance_a[k] - distance_b[k]) * inverse_distance, shift)
                weights_a[k] *= cell
                weights_b[k] *= 1.0 - cell
        for k in range(point_count):
            weight_sums[k] += weights_a[k]
    for a in range(atom_count):
        for k in range(point_count):
            weights[a, k] /= weight_sums[k]
    return weights, distance


@jit_kernel
def add_weight_gradient(
    points: np.ndarray,
    atom_indices: np.ndarray,
    energy: np.ndarray,
    positions: np.ndarray,
    atom_distances: np.ndarray,
    adjustment: np.ndarray,
    atom_gradient: np.ndarray,
    point_gradient: np.ndarray,
) -> None:
    """Add the partition weights' part of the derivative of `energy.sum()` to both gradients."""
    atom_count = len(positions)
    point_count = points.shape[1]
    log_cell_derivative, distance = compute_becke_weights(points, positions, atom_distances, adjustment)
    distance_derivative = np.zeros((atom_count, point_count))
    significant_counts = np.zeros(atom_count, np.int64)
    for a in range(atom_count):
        significant_count = 0
        for k in range(point_count):
            significant_count += (log_cell_derivative[a, k] > _GRADIENT_WEIGHT_CUTOFF) | (
                atom_indices[k] == a
            )
            log_cell_derivative[a, k] = energy[k] * ((atom_indices[k] == a) - log_cell_derivative[a, k])
        significant_counts[a] = significant_count
    for a in range(atom_count):
        for b in range(a):
            if not (significant_counts[a] or significant_counts[b]):
                continue
            inverse_distance = 1.0 / atom_distances[a, b]
            shift = adjustment[a, b]
            separation_derivative = 0.0
            for k in range(point_count):
                mu = (distance[a, k] - distance[b, k]) * inverse_distance
                cell, cell_derivative = _eval_cell_function(mu, shift)
                pair_term = log_cell_derivative[a, k] * (1.0 - cell) - log_cell_derivative[b, k] * cell
                pair_term *= cell_derivative * inverse_distance / max(cell * (1.0 - cell), 1e-14)
                distance_derivative[a, k] += pair_term
                distance_derivative[b, k] -= pair_term
                separation_derivative -= pair_term * mu
            for axis in range(3):
                component = (
                    separation_derivative * inverse_distance * (positions[a, axis] - positions[b, axis])
                )
                atom_gradient[a, axis] += component
                atom_gradient[b, axis] -= component
    for a in range(atom_count):
        for axis in range(3):
            centre = positions[a, axis]
            total = 0.0
            for k in range(point_count):
                component = (
                    distance_derivative[a, k] * (points[axis, k] - centre) / max(distance[a, k], 1e-12)
                )
                point_gradient[axis, k] += component
                total += component
            atom_gradient[a, axis] -= total
