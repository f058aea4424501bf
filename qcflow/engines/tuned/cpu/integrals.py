"""Three-centre Coulomb integrals over screened pairs of functions, and their contracted derivatives."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qcflow.engines.tuned.cpu.basis import PackedBasis
from qcflow.engines.tuned.cpu.hermite import (
    HERMITE_COUNTS,
    HERMITE_INDICES,
    HERMITE_POWERS,
    MAX_PAIR_DEGREE,
    TABLE_SHAPE,
    GaussianSources,
    allocate_coulomb_buffers,
    compute_hermite_coulomb,
    expand_primitive_product,
)
from qcflow.engines.tuned.cpu.workspace import jit_kernel
from qcflow.geometry.symmetry import compute_distance_matrix


class ShellPairs(NamedTuple):
    """Pairs of groups, sorted by the left group. Their function pairs are the rows of the integrals."""

    groups: np.ndarray  # [pair, 2]
    first_row: np.ndarray  # [pair + 1]
    first_product: np.ndarray  # [pair + 1]
    primitives: np.ndarray  # [product, 2]
    ao_indices: np.ndarray  # [2, row]

    def get_row_slice(self, block: tuple[int, int]) -> slice:
        return slice(*self.first_row[list(block)])


def find_significant_pairs(shells: PackedBasis, positions: np.ndarray, charge_cutoff: float) -> ShellPairs:
    """Find the pairs, with left >= right, whose estimated product charge exceeds `charge_cutoff`."""
    group = np.repeat(np.arange(len(shells.atom)), np.diff(shells.first_primitive))[:-1]
    exponent = shells.exponent[:-1]
    degree = shells.degree[group]
    atom = shells.atom[group]
    exponent_sum = exponent[:, None] + exponent
    distances = compute_distance_matrix(positions)[np.ix_(atom, atom)]
    # Each monomial is evaluated one Gaussian width beyond the centre of the product.
    amplitude = 0.4 * np.abs(shells.radial[:-1]).max(axis=1)[:, None]
    amplitude = (
        amplitude
        * np.maximum(distances * exponent / exponent_sum + exponent_sum**-0.5, 1.0) ** degree[:, None]
    )
    charge = (
        amplitude
        * amplitude.T
        * (np.pi / exponent_sum) ** 1.5
        * np.exp(-np.outer(exponent, exponent) / exponent_sum * distances**2)
    )
    return _build_shell_pairs(shells, np.argwhere((charge > charge_cutoff) & (group[:, None] >= group)))


def pair_with_unit_function(shells: PackedBasis) -> ShellPairs:
    """Pair every function with the constant function 1."""
    unit_index = len(shells.exponent) - 1
    return _build_shell_pairs(
        shells, np.column_stack([np.arange(unit_index), np.full(unit_index, unit_index)])
    )


def split_pair_blocks(pairs: ShellPairs, rows_per_block: int) -> list[tuple[int, int]]:
    """Split `pairs` into ranges of about `rows_per_block` rows, without splitting a left group."""
    group_starts = np.flatnonzero(np.diff(pairs.groups[:, 0], prepend=-1))
    block_starts = group_starts[np.diff(pairs.first_row[group_starts] // rows_per_block, prepend=-1) > 0]
    return list(pairwise([*block_starts.tolist(), len(pairs.groups)]))


def _build_shell_pairs(shells: PackedBasis, primitives: np.ndarray) -> ShellPairs:
    group_count = len(shells.atom)
    function_counts = np.diff(shells.first_function)
    keys = np.repeat(np.arange(group_count), np.diff(shells.first_primitive))[primitives] @ [group_count, 1]
    sort_indices = np.argsort(keys, kind="stable")
    unique_keys, first_product = np.unique(keys[sort_indices], return_index=True)
    left, right = np.divmod(unique_keys, group_count)
    first_row = np.concatenate([[0], np.cumsum(function_counts[left] * function_counts[right])])
    pair_of_row = np.repeat(np.arange(len(unique_keys)), np.diff(first_row))
    function_offsets = np.divmod(
        np.arange(first_row[-1]) - first_row[pair_of_row], function_counts[right][pair_of_row]
    )
    return ShellPairs(
        groups=np.column_stack([left, right]),
        first_row=first_row,
        first_product=np.append(first_product, len(keys)),
        primitives=np.ascontiguousarray(primitives[sort_indices]),
        ao_indices=shells.ao_index[
            shells.first_function[np.array([left[pair_of_row], right[pair_of_row]])] + function_offsets
        ],
    )


@jit_kernel
def compute_integrals(
    shells: PackedBasis,
    pairs: ShellPairs,
    sources: GaussianSources,
    positions: np.ndarray,
    start: int,
    stop: int,
) -> np.ndarray:
    """Compute the integrals [row, column] of the pairs in `range(start, stop)`."""
    column_count = sources.first_column[-1]
    out = np.empty((pairs.first_row[stop] - pairs.first_row[start], column_count))
    buffers = allocate_coulomb_buffers(sources)
    tables = np.zeros(TABLE_SHAPE)
    centre = np.empty(3)
    for pair in range(start, stop):
        left, right = pairs.groups[pair, 0], pairs.groups[pair, 1]
        order = shells.degree[left] + shells.degree[right]
        first_product = pairs.first_product[pair]
        product_count = pairs.first_product[pair + 1] - pairs.first_product[pair]
        hermite_count = HERMITE_COUNTS[order + 1]
        row_count = pairs.first_row[pair + 1] - pairs.first_row[pair]
        expansion = np.empty((1, row_count, hermite_count))
        expansions = np.empty((row_count, product_count * hermite_count))
        repulsion = np.empty((product_count * hermite_count, column_count))
        for n in range(product_count):
            p, q = pairs.primitives[first_product + n, 0], pairs.primitives[first_product + n, 1]
            expand_primitive_product(shells, positions, (left, right), (p, q), tables, centre, expansion)
            compute_hermite_coulomb(
                sources,
                shells.exponent[p] + shells.exponent[q],
                centre,
                order,
                buffers,
                repulsion[n * hermite_count :],
            )
            for row in range(row_count):
                for h in range(hermite_count):
                    expansions[row, n * hermite_count + h] = expansion[0, row, h]
        row = pairs.first_row[pair] - pairs.first_row[start]
        np.dot(expansions, repulsion, out[row : row + row_count])
    return out


@jit_kernel
def add_integral_gradient(
    shells: PackedBasis,
    pairs: ShellPairs,
    sources: GaussianSources,
    positions: np.ndarray,
    start: int,
    stop: int,
    weights: np.ndarray,
    atom_gradient: np.ndarray,
    column_gradient: np.ndarray,
) -> None:
    """Add the derivatives of sum(weights * integrals) with respect to pair atoms and column centres."""
    column_count = sources.first_column[-1]
    buffers = allocate_coulomb_buffers(sources)
    tables = np.zeros(TABLE_SHAPE)
    centre = np.empty(3)
    repulsion = np.empty((HERMITE_COUNTS[MAX_PAIR_DEGREE + 2], column_count))
    for pair in range(start, stop):
        left, right = pairs.groups[pair, 0], pairs.groups[pair, 1]
        order = shells.degree[left] + shells.degree[right]
        hermite_count = HERMITE_COUNTS[order + 1]
        row_count = pairs.first_row[pair + 1] - pairs.first_row[pair]
        row = pairs.first_row[pair] - pairs.first_row[start]
        pair_weights = weights[row : row + row_count]
        expansion = np.empty((4, row_count, hermite_count))
        hermite_weights = np.empty((hermite_count, column_count))
        contracted_weights = np.empty((row_count, hermite_count))
        for product in range(pairs.first_product[pair], pairs.first_product[pair + 1]):
            p, q = pairs.primitives[product, 0], pairs.primitives[product, 1]
            exponent_sum = shells.exponent[p] + shells.exponent[q]
            expand_primitive_product(shells, positions, (left, right), (p, q), tables, centre, expansion)
            compute_hermite_coulomb(sources, exponent_sum, centre, order + 1, buffers, repulsion)
            np.dot(expansion[0].T, pair_weights, hermite_weights)
            np.dot(pair_weights, repulsion[:hermite_count].T, contracted_weights)
            for axis in range(3):
                # The derivative with respect to the product's centre raises the Hermite order. By
                # translational invariance, that with respect to the source has the opposite sign.
                centre_derivative = separation_derivative = 0.0
                for h in range(hermite_count):
                    raised_index = HERMITE_INDICES[
                        HERMITE_POWERS[h, 0] + (axis == 0),
                        HERMITE_POWERS[h, 1] + (axis == 1),
                        HERMITE_POWERS[h, 2] + (axis == 2),
                    ]
                    for k in range(column_count):
                        term = hermite_weights[h, k] * repulsion[raised_index, k]
                        column_gradient[axis, k] -= term
                        centre_derivative += term
                    for row in range(row_count):
                        separation_derivative += expansion[axis + 1, row, h] * contracted_weights[row, h]
                left_derivative = (
                    shells.exponent[p] / exponent_sum * centre_derivative + separation_derivative
                )
                atom_gradient[shells.atom[left], axis] += left_derivative
                atom_gradient[shells.atom[right], axis] += centre_derivative - left_derivative
