"""Atomic orbitals on one block of grid points, in float32, and their contractions.

`ao` has shape (4, nao, npoints): the value and the three first derivatives. A density or a potential has
shape (4, npoints), with the same components.
"""

import numpy as np

from qcflow.engines.tuned.coverage import MAX_ORBITAL_DEGREE
from qcflow.engines.tuned.cpu.basis import PackedBasis
from qcflow.engines.tuned.cpu.workspace import jit_kernel

# Smaller numbers are stored as zero, because their products would be denormal, which is slow.
_FLUSH_TO_ZERO_THRESHOLD = 1e-12
_MIN_EXP_ARGUMENT = -26.0


@jit_kernel
def _eval_primitives(
    shells: PackedBasis,
    group: int,
    centre: np.ndarray,
    points: np.ndarray,
    powers: np.ndarray,
    gaussians: np.ndarray,
) -> None:
    """Fill `gaussians` with the group's primitives, and set `powers[axis, n + 2] = offset ** n`.

    `offset` is `points - centre`. The entries for n < 0 remain zero.
    """
    point_count = points.shape[1]
    for axis in range(3):
        origin = centre[axis]
        for k in range(point_count):
            powers[axis, 3, k] = points[axis, k] - origin
        for n in range(4, shells.degree[group] + 3):
            for k in range(point_count):
                powers[axis, n, k] = powers[axis, n - 1, k] * powers[axis, 3, k]
    for n in range(shells.first_primitive[group + 1] - shells.first_primitive[group]):
        exponent = shells.exponent[shells.first_primitive[group] + n]
        for k in range(point_count):
            # exp(x) as exp(x / 64) ** 64, which the compiler can vectorise.
            x = -exponent * (powers[0, 3, k] ** 2 + powers[1, 3, k] ** 2 + powers[2, 3, k] ** 2)
            y = max(x, _MIN_EXP_ARGUMENT) * (1 / 64)
            e = 1 + y * (
                1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y / 5040)))))
            )
            for _ in range(6):
                e *= e
            gaussians[n, k] = e if x > _MIN_EXP_ARGUMENT else 0.0


@jit_kernel
def _eval_radial(
    shells: PackedBasis, group: int, function: int, gaussians: np.ndarray, out: np.ndarray
) -> None:
    """Set `out[n]` to (2 d/dr²)^n of the radial part of `function`."""
    out.fill(0.0)
    first_primitive = shells.first_primitive[group]
    for n in range(shells.first_primitive[group + 1] - first_primitive):
        weight = shells.radial[first_primitive + n, function - shells.first_function[group]]
        for order in range(len(out)):
            for k in range(out.shape[1]):
                out[order, k] += weight * gaussians[n, k]
            weight *= -2.0 * shells.exponent[first_primitive + n]


@jit_kernel
def _allocate_buffers(shells: PackedBasis, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    powers = np.zeros((3, MAX_ORBITAL_DEGREE + 3, point_count))
    powers[:, 2] = 1.0
    max_primitive_count = 0
    for group in range(len(shells.atom)):
        max_primitive_count = max(
            max_primitive_count, shells.first_primitive[group + 1] - shells.first_primitive[group]
        )
    return powers, np.empty((max_primitive_count, point_count))


@jit_kernel
def _add_monomial(powers: np.ndarray, x: int, y: int, z: int, weight: float, out: np.ndarray) -> None:
    if weight != 0.0:
        for k in range(len(out)):
            out[k] += weight * powers[0, x + 2, k] * powers[1, y + 2, k] * powers[2, z + 2, k]


@jit_kernel
def _eval_angular(shells: PackedBasis, function: int, powers: np.ndarray, out: np.ndarray) -> None:
    """Set `out[0]` to the solid harmonic of `function`, and `out[1:4]` to its derivatives."""
    out.fill(0.0)
    for term in range(shells.first_term[function], shells.first_term[function + 1]):
        x, y, z = shells.powers[term, 0], shells.powers[term, 1], shells.powers[term, 2]
        weight = shells.angular[term]
        _add_monomial(powers, x, y, z, weight, out[0])
        _add_monomial(powers, x - 1, y, z, weight * x, out[1])
        _add_monomial(powers, x, y - 1, z, weight * y, out[2])
        _add_monomial(powers, x, y, z - 1, weight * z, out[3])


@jit_kernel
def eval_ao_block(
    shells: PackedBasis, groups: np.ndarray, positions: np.ndarray, points: np.ndarray, ao: np.ndarray
) -> None:
    """Fill `ao` with the functions of `groups` at `points`, shape (3, npoints)."""
    point_count = points.shape[1]
    row = 0
    powers, gaussians = _allocate_buffers(shells, point_count)
    radial = np.empty((2, point_count))
    angular = np.empty((4, point_count))
    for group in groups:
        _eval_primitives(shells, group, positions[shells.atom[group]], points, powers, gaussians)
        for function in range(shells.first_function[group], shells.first_function[group + 1]):
            _eval_radial(shells, group, function, gaussians, radial)
            _eval_angular(shells, function, powers, angular)
            for k in range(point_count):
                value = radial[0, k] * angular[0, k]
                ao[0, row, k] = value if abs(value) > _FLUSH_TO_ZERO_THRESHOLD else 0.0
            for axis in range(3):
                for k in range(point_count):
                    value = (
                        radial[1, k] * powers[axis, 3, k] * angular[0, k]
                        + radial[0, k] * angular[axis + 1, k]
                    )
                    ao[axis + 1, row, k] = value if abs(value) > _FLUSH_TO_ZERO_THRESHOLD else 0.0
            row += 1


@jit_kernel
def _gather_submatrix(matrix: np.ndarray, ao_indices: np.ndarray) -> np.ndarray:
    out = np.empty((len(ao_indices), len(ao_indices)), np.float32)
    for i in range(len(ao_indices)):
        for j in range(len(ao_indices)):
            out[i, j] = matrix[np.uint64(ao_indices[i]), np.uint64(ao_indices[j])]
    return out


@jit_kernel
def _scale_ao(ao: np.ndarray, potential: np.ndarray, local_weight: float) -> np.ndarray:
    """Apply `potential` to each AO, with its local part scaled by `local_weight`: shape (nao, npoints)."""
    out = np.empty(ao.shape[1:], np.float32)
    local_factor = np.float32(local_weight)
    for i in range(len(out)):
        for k in range(ao.shape[2]):
            out[i, k] = (
                local_factor * potential[0, k] * ao[0, i, k]
                + potential[1, k] * ao[1, i, k]
                + potential[2, k] * ao[2, i, k]
                + potential[3, k] * ao[3, i, k]
            )
    return out


@jit_kernel
def eval_rho_block(ao: np.ndarray, ao_indices: np.ndarray, dm: np.ndarray) -> np.ndarray:
    """Evaluate the density of the symmetric matrix `dm`, and half of its gradient."""
    dm_ao = np.dot(_gather_submatrix(dm, ao_indices), ao[0])
    out = np.zeros((4, dm_ao.shape[1]), np.float32)
    for component in range(4):
        for i in range(len(ao_indices)):
            for k in range(out.shape[1]):
                out[component, k] += dm_ao[i, k] * ao[component, i, k]
    return out


@jit_kernel
def add_vxc_block(ao: np.ndarray, ao_indices: np.ndarray, potential: np.ndarray, matrix: np.ndarray) -> None:
    """Add this block's contribution to `matrix`, such that Vxc = matrix + matrix.T."""
    block = np.dot(ao[0], _scale_ao(ao, potential, 0.5).T)
    for i in range(len(ao_indices)):
        for j in range(len(ao_indices)):
            matrix[np.uint64(ao_indices[i]), np.uint64(ao_indices[j])] += block[i, j]


@jit_kernel
def add_ao_gradient(
    shells: PackedBasis,
    groups: np.ndarray,
    positions: np.ndarray,
    points: np.ndarray,
    ao: np.ndarray,
    ao_indices: np.ndarray,
    dms: np.ndarray,
    potentials: np.ndarray,
    atom_gradient: np.ndarray,
    point_gradient: np.ndarray,
) -> None:
    """Add the energy's derivatives with respect to the AO centres and the grid points to the gradients."""
    point_count = points.shape[1]
    row = 0
    # The derivative of the energy with respect to each AO's value and first derivatives.
    ao_adjoint = np.zeros(ao.shape, np.float32)
    for spin in range(len(dms)):
        dm = _gather_submatrix(dms[spin], ao_indices)
        dm_scaled_ao = np.dot(dm, _scale_ao(ao, potentials[spin], 1.0))
        dm_ao = np.dot(dm, ao[0])
        for i in range(len(ao_indices)):
            for k in range(point_count):
                ao_adjoint[0, i, k] += dm_scaled_ao[i, k]
            for axis in range(1, 4):
                for k in range(point_count):
                    ao_adjoint[axis, i, k] += potentials[spin, axis, k] * dm_ao[i, k]

    powers, gaussians = _allocate_buffers(shells, point_count)
    radial = np.empty((3, point_count))
    angular = np.empty((4, point_count))
    offset_projection = np.empty(point_count)
    radial_term = np.empty(point_count)
    angular_hessian = np.empty(point_count)
    for group in groups:
        atom = shells.atom[group]
        _eval_primitives(shells, group, positions[atom], points, powers, gaussians)
        for function in range(shells.first_function[group], shells.first_function[group + 1]):
            _eval_radial(shells, group, function, gaussians, radial)
            _eval_angular(shells, function, powers, angular)
            for k in range(point_count):
                u, v, w = ao_adjoint[1, row, k], ao_adjoint[2, row, k], ao_adjoint[3, row, k]
                offset_projection[k] = u * powers[0, 3, k] + v * powers[1, 3, k] + w * powers[2, 3, k]
                angular_projection = u * angular[1, k] + v * angular[2, k] + w * angular[3, k]
                radial_term[k] = (
                    radial[2, k] * offset_projection[k] * angular[0, k] + radial[1, k] * angular_projection
                )
            for axis in range(3):
                total = 0.0
                for k in range(point_count):
                    component = 2.0 * (
                        ao_adjoint[0, row, k] * ao[axis + 1, row, k]
                        + radial_term[k] * powers[axis, 3, k]
                        + radial[1, k]
                        * (
                            ao_adjoint[axis + 1, row, k] * angular[0, k]
                            + offset_projection[k] * angular[axis + 1, k]
                        )
                    )
                    point_gradient[axis, k] += component
                    total += component
                # The second derivatives of the solid harmonic, which are zero for s and p functions.
                for second_axis in range(3 if shells.degree[group] > 1 else 0):
                    angular_hessian.fill(0.0)
                    for term in range(shells.first_term[function], shells.first_term[function + 1]):
                        power = shells.powers[term]
                        weight = (
                            shells.angular[term] * power[axis] * (power[second_axis] - (axis == second_axis))
                        )
                        x = power[0] - (axis == 0) - (second_axis == 0)
                        y = power[1] - (axis == 1) - (second_axis == 1)
                        z = power[2] - (axis == 2) - (second_axis == 2)
                        _add_monomial(powers, x, y, z, weight, angular_hessian)
                    for k in range(point_count):
                        component = (
                            2.0 * radial[0, k] * angular_hessian[k] * ao_adjoint[second_axis + 1, row, k]
                        )
                        point_gradient[axis, k] += component
                        total += component
                atom_gradient[atom, axis] -= total
            row += 1
