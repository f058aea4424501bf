"""McMurchie-Davidson recurrences, vectorised over all auxiliary functions.

A solid-harmonic Gaussian is a pure derivative of an s Gaussian, so an auxiliary function needs no
Hermite expansion. See Helgaker, Jørgensen and Olsen, Molecular Electronic-Structure Theory, ch. 9.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import hyp1f1

from qcflow.engines.tuned.coverage import MAX_ORBITAL_DEGREE
from qcflow.engines.tuned.cpu.basis import PackedBasis, list_monomials
from qcflow.engines.tuned.cpu.workspace import jit_kernel

_MAX_AUXILIARY_DEGREE = 4
MAX_PAIR_DEGREE = max(2 * MAX_ORBITAL_DEGREE, _MAX_AUXILIARY_DEGREE)
_MAX_ORDER = MAX_PAIR_DEGREE + _MAX_AUXILIARY_DEGREE + 1
# Shape of `tables` in `expand_primitive_product`, whose left function may be an auxiliary function.
TABLE_SHAPE = (2, 3, _MAX_AUXILIARY_DEGREE + 2, MAX_ORBITAL_DEGREE + 1, MAX_PAIR_DEGREE + 4)

# Hermite functions are indexed by ascending order; HERMITE_COUNTS[n + 1] of them have order n or less.
HERMITE_POWERS = np.array([powers for order in range(_MAX_ORDER + 1) for powers in list_monomials(order)])
HERMITE_COUNTS = np.searchsorted(HERMITE_POWERS.sum(axis=1), np.arange(_MAX_ORDER + 2))
HERMITE_INDICES = np.zeros((_MAX_ORDER + 1,) * 3, dtype=np.int64)
HERMITE_INDICES[tuple(HERMITE_POWERS.T)] = np.arange(len(HERMITE_POWERS))

# The recurrence computes each function from two lower ones, along its first axis with a non-zero power.
_RECURRENCE_AXES = (HERMITE_POWERS > 0).argmax(axis=1)
_RECURRENCE_FACTORS = HERMITE_POWERS[np.arange(len(HERMITE_POWERS)), _RECURRENCE_AXES] - 1.0
_LOWERED_ONCE_INDICES, _LOWERED_TWICE_INDICES = (
    HERMITE_INDICES[tuple((HERMITE_POWERS - n * np.eye(3, dtype=int)[_RECURRENCE_AXES]).clip(0).T)]
    for n in (1, 2)
)

_BOYS_ASYMPTOTIC_THRESHOLD = 36.0
_BOYS_NODES_PER_UNIT = 20
_TAYLOR_TERM_COUNT = 6
_BOYS_NODES = np.arange(int(_BOYS_ASYMPTOTIC_THRESHOLD * _BOYS_NODES_PER_UNIT) + 2) / _BOYS_NODES_PER_UNIT
_BOYS_ORDERS = np.arange(_MAX_ORDER + _TAYLOR_TERM_COUNT)
_BOYS_TABLE = hyp1f1(_BOYS_ORDERS + 0.5, _BOYS_ORDERS + 1.5, -_BOYS_NODES[:, None]) / (2 * _BOYS_ORDERS + 1)
_EXP_TABLE = np.exp(-_BOYS_NODES)

# The rows of the scratch buffer that follow the three components of the distance to each source.
_ARGUMENT_ROW, _EXP_TERM_ROW, _FACTOR_ROW, _SCALE_ROW = range(3, 7)

CoulombBuffers = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class GaussianSources(NamedTuple):
    """Uncontracted Gaussian charge distributions, in batches of one angular momentum.

    They are the columns of every integral array, ordered by batch, then by harmonic, then by source.
    They interact through the sum of `operator_weight` * erf(ωr) / r.
    """

    degree: np.ndarray  # [batch]
    first_source: np.ndarray  # [batch + 1]
    first_column: np.ndarray  # [batch + 1]
    centre: np.ndarray  # [3, source]
    exponent: np.ndarray  # [source]
    weight: np.ndarray  # [source]
    first_term: np.ndarray  # [harmonic + 1]; degree l starts at harmonic l²
    powers: np.ndarray  # [term, 3]
    angular: np.ndarray  # [term]
    operator_weight: np.ndarray  # [operator term]
    operator_attenuation: np.ndarray  # [operator term]; 1 / ω², which is 0 for 1 / r


@jit_kernel
def allocate_coulomb_buffers(sources: GaussianSources) -> CoulombBuffers:
    """Allocate the `buffers` argument of `compute_hermite_coulomb`."""
    max_batch_size = 0
    for batch in range(len(sources.degree)):
        max_batch_size = max(max_batch_size, sources.first_source[batch + 1] - sources.first_source[batch])
    return (
        np.zeros((7, max_batch_size)),
        np.zeros((_MAX_ORDER + 1, max_batch_size)),
        np.zeros((_MAX_ORDER + 1, max_batch_size)),
        np.zeros((len(HERMITE_POWERS), max_batch_size)),
    )


@jit_kernel
def compute_hermite_coulomb(
    sources: GaussianSources,
    exponent: float,
    centre: np.ndarray,
    order: int,
    buffers: CoulombBuffers,
    out: np.ndarray,
) -> None:
    """Set `out[h, column]` to the Coulomb integral of each Hermite Gaussian up to `order` with a source."""
    scratch, boys, term_boys, table = buffers
    argument = scratch[_ARGUMENT_ROW]
    factor = scratch[_FACTOR_ROW]
    scale = scratch[_SCALE_ROW]
    for batch, degree in enumerate(sources.degree):
        start, stop = sources.first_source[batch], sources.first_source[batch + 1]
        source_count = stop - start
        max_order = order + degree
        exponents = sources.exponent[start:stop]
        weights = sources.weight[start:stop]
        for axis in range(3):
            source_centres = sources.centre[axis, start:stop]
            origin = centre[axis]
            for k in range(source_count):
                scratch[axis, k] = origin - source_centres[k]
        for operator_term in range(len(sources.operator_weight)):
            for k in range(source_count):
                inverse = 1.0 / np.sqrt(exponent + exponents[k])
                reduced_exponent = exponent * exponents[k] * inverse * inverse
                argument[k] = reduced_exponent * (
                    scratch[0, k] ** 2 + scratch[1, k] ** 2 + scratch[2, k] ** 2
                )
                factor[k] = -2.0 * reduced_exponent
                scale[k] = weights[k] * inverse * (1.0 / exponent)
            operator_weight = sources.operator_weight[operator_term]
            attenuation = sources.operator_attenuation[operator_term]
            if attenuation != 0.0 or operator_weight != 1.0:
                # erf(ωr) / r adds 1 / ω² to the inverse of the reduced exponent.
                for k in range(source_count):
                    ratio = 1.0 / (1.0 - 0.5 * attenuation * factor[k])
                    argument[k] *= ratio
                    factor[k] *= ratio
                    scale[k] *= operator_weight * np.sqrt(ratio)
            if operator_term == 0:
                _compute_scaled_boys(max_order, source_count, scratch, boys)
            else:
                # The recurrence is linear, so it is applied once, to the sum of the terms.
                _compute_scaled_boys(max_order, source_count, scratch, term_boys)
                for n in range(max_order + 1):
                    for k in range(source_count):
                        boys[n, k] += term_boys[n, k]

        # The update is in place: in descending order, the lower entries still contain the previous level.
        for n in range(max_order, -1, -1):
            for h in range(HERMITE_COUNTS[max_order - n + 1] - 1, 0, -1):
                axis = _RECURRENCE_AXES[h]
                lowered_once = _LOWERED_ONCE_INDICES[h]
                lowered_twice = _LOWERED_TWICE_INDICES[h]
                multiplier = _RECURRENCE_FACTORS[h]
                if multiplier == 0.0:
                    for k in range(source_count):
                        table[h, k] = scratch[axis, k] * table[lowered_once, k]
                else:
                    for k in range(source_count):
                        table[h, k] = (
                            scratch[axis, k] * table[lowered_once, k] + multiplier * table[lowered_twice, k]
                        )
            for k in range(source_count):
                table[0, k] = boys[n, k]

        for h in range(HERMITE_COUNTS[order + 1]):
            for m in range(2 * degree + 1):
                column = np.uint64(sources.first_column[batch] + m * source_count)
                first_term = sources.first_term[degree * degree + m]
                for term in range(first_term, sources.first_term[degree * degree + m + 1]):
                    powers = sources.powers
                    angular = sources.angular[term]
                    row = HERMITE_INDICES[
                        HERMITE_POWERS[h, 0] + powers[term, 0],
                        HERMITE_POWERS[h, 1] + powers[term, 1],
                        HERMITE_POWERS[h, 2] + powers[term, 2],
                    ]
                    if term == first_term:
                        for k in range(source_count):
                            out[h, column + np.uint64(k)] = angular * table[row, k]
                    else:
                        for k in range(source_count):
                            out[h, column + np.uint64(k)] += angular * table[row, k]


@jit_kernel
def _compute_scaled_boys(max_order: int, source_count: int, scratch: np.ndarray, boys: np.ndarray) -> None:
    """Set `boys[n, source]` to scale * factor**n * F_n(argument), from the rows of `scratch`."""
    # The Boys function of `max_order`: the asymptotic form, then the table for small arguments.
    for k in range(source_count):
        scratch[_EXP_TERM_ROW, k] = 0.5 / max(scratch[_ARGUMENT_ROW, k], 1.0)
        boys[max_order, k] = np.sqrt(0.5 * np.pi * scratch[_EXP_TERM_ROW, k])
    for n in range(max_order):
        for k in range(source_count):
            boys[max_order, k] *= (2 * n + 1) * scratch[_EXP_TERM_ROW, k]
    for k in range(source_count):
        scratch[_EXP_TERM_ROW, k] = 0.0
        if scratch[_ARGUMENT_ROW, k] < _BOYS_ASYMPTOTIC_THRESHOLD:
            node = np.uint64(scratch[_ARGUMENT_ROW, k] * _BOYS_NODES_PER_UNIT + 0.5)
            offset = node * (1.0 / _BOYS_NODES_PER_UNIT) - scratch[_ARGUMENT_ROW, k]
            value = _BOYS_TABLE[node, np.uint64(max_order + _TAYLOR_TERM_COUNT - 1)]
            series = 1.0
            for term in range(_TAYLOR_TERM_COUNT - 1, 0, -1):
                value = _BOYS_TABLE[node, np.uint64(max_order + term - 1)] + value * (offset * (1.0 / term))
                series = 1.0 + series * (offset * (1.0 / term))
            boys[max_order, k] = value
            scratch[_EXP_TERM_ROW, k] = _EXP_TABLE[node] * series
    for n in range(max_order, 0, -1):
        inverse = 1.0 / (2 * n - 1)
        for k in range(source_count):
            boys[n - 1, k] = (
                2.0 * scratch[_ARGUMENT_ROW, k] * boys[n, k] + scratch[_EXP_TERM_ROW, k]
            ) * inverse
    for n in range(max_order + 1):
        for k in range(source_count):
            boys[n, k] *= scratch[_SCALE_ROW, k]
            scratch[_SCALE_ROW, k] *= scratch[_FACTOR_ROW, k]


@jit_kernel
def expand_primitive_product(
    shells: PackedBasis,
    positions: np.ndarray,
    groups: tuple[int, int],
    primitives: tuple[int, int],
    tables: np.ndarray,
    centre: np.ndarray,
    out: np.ndarray,
) -> None:
    """Expand the products of two primitives in Hermite Gaussians, as `out[0, function pair, h]`.

    `centre` receives the centre of the product. If `len(out)` is 4, `out[1:4]` receives the derivatives with
    respect to the vector between the two atoms.
    """
    left, right = groups
    p, q = primitives
    a, b = shells.exponent[p], shells.exponent[q]
    left_degree, right_degree = shells.degree[left], shells.degree[right]
    exponent_sum = a + b
    # tables[derivative, axis, i, j, t + 1] stays zero outside 0 <= t <= i + j.
    for axis in range(3):
        origin = positions[shells.atom[right], axis]
        separation = positions[shells.atom[left], axis] - origin
        centre[axis] = origin + a / exponent_sum * separation
        e = tables[0, axis]
        e[0, 0, 1] = np.exp(-a * b / exponent_sum * separation * separation)
        for i in range(left_degree + 2):
            for j in range(int(i == 0), right_degree + 1):
                u, v, shift = (
                    (i, j - 1, a / exponent_sum * separation)
                    if j
                    else (i - 1, j, -b / exponent_sum * separation)
                )
                for t in range(1, i + j + 2):
                    e[i, j, t] = (
                        e[u, v, t - 1] * (0.5 / exponent_sum) + shift * e[u, v, t] + t * e[u, v, t + 1]
                    )
        if len(out) > 1:
            for i in range(left_degree + 1):
                for j in range(right_degree + 1):
                    for t in range(1, i + j + 2):
                        derivative = (
                            2 * a * e[i + 1, j, t]
                            - i * e[max(i - 1, 0), j, t]
                            - a / exponent_sum * e[i, j, t - 1]
                        )
                        tables[1, axis, i, j, t] = derivative

    out.fill(0.0)
    row = 0
    for f in range(shells.first_function[left], shells.first_function[left + 1]):
        for g in range(shells.first_function[right], shells.first_function[right + 1]):
            radial = (
                shells.radial[p, f - shells.first_function[left]]
                * shells.radial[q, g - shells.first_function[right]]
            )
            for r in range(shells.first_term[f], shells.first_term[f + 1]):
                for s in range(shells.first_term[g], shells.first_term[g + 1]):
                    weight = radial * shells.angular[r] * shells.angular[s]
                    ix, iy, iz = shells.powers[r, 0], shells.powers[r, 1], shells.powers[r, 2]
                    jx, jy, jz = shells.powers[s, 0], shells.powers[s, 1], shells.powers[s, 2]
                    for t in range(ix + jx + 1):
                        for u in range(iy + jy + 1):
                            for v in range(iz + jz + 1):
                                h = HERMITE_INDICES[t, u, v]
                                x = tables[0, 0, ix, jx, t + 1]
                                y = tables[0, 1, iy, jy, u + 1]
                                z = tables[0, 2, iz, jz, v + 1]
                                out[0, row, h] += weight * x * y * z
                                if len(out) > 1:
                                    out[1, row, h] += weight * tables[1, 0, ix, jx, t + 1] * y * z
                                    out[2, row, h] += weight * x * tables[1, 1, iy, jy, u + 1] * z
                                    out[3, row, h] += weight * x * y * tables[1, 2, iz, jz, v + 1]
            row += 1
