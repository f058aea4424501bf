"""Density-fitted Coulomb, exchange and nuclear attraction at one geometry.

The tensor is stored in float32. Coulomb is contracted in float64; exchange, a small part of the energy, is
contracted in float32.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pyscf import gto
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from qcflow.engines.tuned.cpu.basis import PackedBasis
from qcflow.engines.tuned.cpu.df_basis import AuxiliaryBasis
from qcflow.engines.tuned.cpu.integrals import compute_integrals, find_significant_pairs, split_pair_blocks
from qcflow.engines.tuned.cpu.workspace import Workspace, jit_kernel, split_range
from qcflow.engines.tuned.exchange import TwoElectronOperator

_ROWS_PER_BLOCK = 768
_COLUMNS_PER_BLOCK = 160
_MAX_SLICE_ELEMENTS = 2**24
# Keeps the metric positive definite when auxiliary functions on neighbouring atoms are nearly dependent.
_METRIC_SHIFT = 1e-8
# The inverse Cholesky factor amplifies rounding, so a row with a larger integral is multiplied in float64.
_MAX_FLOAT32_INTEGRAL = 0.1
# Exchange omits rows with a smaller norm. Without `approximate`, the resulting error is about 1e-6 Eh.
_ROW_NORM_CUTOFF = 1e-5
_APPROXIMATE_ROW_NORM_CUTOFF = 7e-4


class AoPairIndex(NamedTuple):
    """For each AO, in CSR layout: the tensor rows that contain it, and the other AO of each row."""

    offsets: np.ndarray
    rows: np.ndarray
    partner_aos: np.ndarray


class DensityFittingTensor:
    """Implements `DensityFittingBackend`.

    Stores B[row, P], for which (μν|λσ) = Σ B[μν, P] B[λσ, P], in blocks of columns.
    The metric's Cholesky factor is triangular, so the leading columns of B are the fit with only the leading
    auxiliary functions.

    The integrals and the metric are those of `operator`. The exchange of a range-separated hybrid therefore
    needs one tensor, and costs the same as that of a global hybrid. `get_hcore` requires `COULOMB_OPERATOR`.
    """

    def __init__(
        self,
        shells: PackedBasis,
        auxbasis: AuxiliaryBasis,
        operator: TwoElectronOperator,
        positions: np.ndarray,
        workspace: Workspace,
        buffer_name: str,
    ) -> None:
        self.shells = shells
        self.auxbasis = auxbasis
        self.positions = positions
        self.workspace = workspace
        self.nao = len(shells.ao_index) - 1
        self.operator = operator
        self.sources = auxbasis.build_sources(positions, operator)
        self.pairs = pairs = find_significant_pairs(shells, positions, auxbasis.charge_cutoff)
        pair_row_counts = np.diff(pairs.first_row)
        # A pair of different groups is stored once and represents both μν and νμ.
        self.row_multiplicities = 1.0 + np.repeat(pairs.groups[:, 0] != pairs.groups[:, 1], pair_row_counts)
        self.pair_blocks = split_pair_blocks(
            pairs, max(_ROWS_PER_BLOCK, 16 * pair_row_counts.sum() // self.nao)
        )
        valence_slices = split_range(auxbasis.valence_count, _COLUMNS_PER_BLOCK)
        self.column_slices = valence_slices + split_range(
            auxbasis.naux, _COLUMNS_PER_BLOCK, auxbasis.valence_count
        )
        self._valence_block_count = len(valence_slices)
        self.inverse_cholesky = self._compute_inverse_cholesky()

        # A heavy atom's one-centre Coulomb energy needs more precision than float32, so additional rows store
        # the rounding errors of the one-centre rows.
        one_centre_rows = np.flatnonzero(np.repeat(np.equal(*shells.atom[pairs.groups.T]), pair_row_counts))
        self._pair_row_indices = np.concatenate([np.arange(len(self.row_multiplicities)), one_centre_rows])
        row_count = len(self._pair_row_indices)
        storage = workspace.allocate(buffer_name, (row_count * auxbasis.naux,), np.float32)
        self._blocks = [
            storage[row_count * columns.start : row_count * columns.stop].reshape(row_count, -1)
            for columns in self.column_slices
        ]
        attraction, row_norms = self._fill_tensor(one_centre_rows)
        self._nuclear_attraction = self._unpack_matrix(attraction)
        self.is_significant_row = row_norms > _ROW_NORM_CUTOFF
        self._pair_index = self._build_pair_index(self.is_significant_row)
        self._approximate_pair_index = self._build_pair_index(row_norms > _APPROXIMATE_ROW_NORM_CUTOFF)

    def limit_library_threads(self) -> AbstractContextManager:
        return self.workspace.limit_library_threads()

    def get_hcore(self, mol: gto.Mole) -> np.ndarray:
        hcore = mol.intor_symmetric("int1e_kin") + self._nuclear_attraction
        return hcore + mol.intor_symmetric("ECPscalar") if mol.has_ecp() else hcore

    def get_j(self, dm: np.ndarray) -> np.ndarray:
        packed_dm = self.pack_matrix(dm)[self._pair_row_indices]

        def accumulate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
            total = np.zeros(len(packed_dm))
            for block in blocks:
                _add_columns(block, _sum_rows(block, packed_dm), total)
            return total

        packed_vj = np.sum(self.workspace.map_partitions(accumulate_blocks, self._blocks), axis=0)
        return self._unpack_matrix(np.bincount(self._pair_row_indices, packed_vj))

    def compute_fit_coefficients(self, dm: np.ndarray) -> np.ndarray:
        """Compute the coefficients, shape (naux,), of the auxiliary functions in the fit of `dm`."""
        packed_dm = self.pack_matrix(dm)[self._pair_row_indices]
        return self.inverse_cholesky @ np.concatenate(
            self.workspace.map_blocks(lambda block: _sum_rows(block, packed_dm), self._blocks)
        )

    def half_transform_block(
        self, mo_coeff: np.ndarray, block_index: int, column_slice: slice = slice(None)
    ) -> np.ndarray:
        """Transform one AO index of a block of B, or of its `column_slice`, to MOs: [μ, i, P] in float32."""
        return self._half_transform_pairs(self._pair_index, mo_coeff, block_index, column_slice)

    def get_k(self, dm_factors: Sequence[np.ndarray], approximate: bool = False) -> np.ndarray:
        """Build K. `approximate` uses only valence auxiliary functions and strongly overlapping AO pairs."""
        if not any(factor.size for factor in dm_factors):
            return np.zeros((len(dm_factors), self.nao, self.nao))
        factor_ranges = list(pairwise(np.cumsum([0, *(factor.shape[1] for factor in dm_factors)])))
        stacked_factors = np.hstack(dm_factors)
        pair_index = self._approximate_pair_index if approximate else self._pair_index

        def accumulate_blocks(block_indices: Iterable[int]) -> np.ndarray:
            vk = np.zeros((len(dm_factors), self.nao, self.nao))
            for block_index in block_indices:
                for column_slice in self.split_block_columns(block_index, stacked_factors.shape[1]):
                    half_transformed = self._half_transform_pairs(
                        pair_index, stacked_factors, block_index, column_slice
                    )
                    width = half_transformed.shape[2]
                    for matrix, (start, stop) in zip(vk, factor_ranges, strict=True):
                        spin_block = half_transformed.reshape(self.nao, -1)[:, start * width : stop * width]
                        matrix += spin_block @ spin_block.T
            return vk

        block_indices = range(self._valence_block_count if approximate else len(self._blocks))
        return np.sum(self.workspace.map_partitions(accumulate_blocks, block_indices), axis=0)

    def split_block_columns(self, block_index: int, orbital_count: int) -> list[slice]:
        """Split a block's columns into slices, to limit the transform to `orbital_count` MOs to ~64 MB."""
        return split_range(
            self._blocks[block_index].shape[1], max(_MAX_SLICE_ELEMENTS // (self.nao * orbital_count), 48)
        )

    def pack_matrix(self, symmetric_matrix: np.ndarray) -> np.ndarray:
        """Return the matrix element of each AO pair's row, times the row's multiplicity."""
        return symmetric_matrix[tuple(self.pairs.ao_indices)] * self.row_multiplicities

    def _unpack_matrix(self, rows: np.ndarray) -> np.ndarray:
        matrix = np.zeros((self.nao, self.nao))
        left, right = self.pairs.ao_indices
        matrix[left, right] = matrix[right, left] = rows
        return matrix

    def _half_transform_pairs(
        self, pair_index: AoPairIndex, mo_coeff: np.ndarray, block_index: int, column_slice: slice
    ) -> np.ndarray:
        tensor = self._blocks[block_index]
        mo_coeff = np.ascontiguousarray(mo_coeff, dtype=np.float32)
        return _half_transform_tensor(
            tensor, *pair_index, mo_coeff, *column_slice.indices(tensor.shape[1])[:2]
        )

    def _compute_inverse_cholesky(self) -> np.ndarray:
        """Compute the inverse of the upper triangular Cholesky factor of the metric."""
        auxbasis = self.auxbasis
        metric = np.empty((auxbasis.naux, auxbasis.naux))

        def fill_block(block: tuple[int, int]) -> None:
            integrals = compute_integrals(
                auxbasis.shells, auxbasis.pairs, self.sources, self.positions, *block
            )
            metric[auxbasis.get_block_columns(block)] = integrals[:, len(self.positions) :]

        self.workspace.map_blocks(fill_block, auxbasis.pair_blocks)
        metric[np.diag_indices_from(metric)] += _METRIC_SHIFT
        # The transpose is Fortran-contiguous, so LAPACK works in place.
        return dtrtri(cholesky(metric.T, overwrite_a=True, check_finite=False), overwrite_c=True)[0]

    def _fill_tensor(self, one_centre_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the tensor, and return each row's nuclear attraction integral and norm."""
        atom_count = len(self.positions)
        row_count = len(self.row_multiplicities)
        attraction = np.empty(row_count)
        squared_norms = np.zeros(row_count)
        remainder_row = np.full(row_count, -1)
        remainder_row[one_centre_rows] = row_count + np.arange(len(one_centre_rows))
        float32_factors = [
            self.inverse_cholesky[: columns.stop, columns].astype(np.float32)
            for columns in self.column_slices
        ]

        def fill_block(block: tuple[int, int]) -> None:
            rows = self.pairs.get_row_slice(block)
            raw_integrals = compute_integrals(self.shells, self.pairs, self.sources, self.positions, *block)
            attraction[rows] = raw_integrals[:, :atom_count].sum(axis=1)
            large_rows, small_rows, large_integrals, small_integrals = _partition_rows_by_magnitude(
                raw_integrals, atom_count
            )
            large_rows = rows.start + large_rows
            small_rows = rows.start + small_rows
            for columns, float32_factor, tensor in zip(
                self.column_slices, float32_factors, self._blocks, strict=True
            ):
                float64_values = (
                    large_integrals[:, : columns.stop] @ self.inverse_cholesky[: columns.stop, columns]
                )
                _store_rows(float64_values, large_rows, remainder_row, tensor, squared_norms)
                _store_rows(
                    small_integrals[:, : columns.stop] @ float32_factor,
                    small_rows,
                    remainder_row,
                    tensor,
                    squared_norms,
                )

        self.workspace.map_blocks(fill_block, self.pair_blocks)
        return attraction, np.sqrt(squared_norms)

    def _build_pair_index(self, row_mask: np.ndarray) -> AoPairIndex:
        left, right = self.pairs.ao_indices
        rows = np.flatnonzero(row_mask)
        transposed_rows = rows[self.row_multiplicities[rows] > 1]
        row_aos = np.concatenate([left[rows], right[transposed_rows]])
        sort_indices = np.argsort(row_aos, kind="stable")
        return AoPairIndex(
            offsets=np.searchsorted(row_aos[sort_indices], np.arange(self.nao + 1)),
            rows=np.concatenate([rows, transposed_rows])[sort_indices],
            partner_aos=np.concatenate([right[rows], left[transposed_rows]])[sort_indices],
        )


@jit_kernel
def _partition_rows_by_magnitude(
    raw_integrals: np.ndarray, first_column: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Partition rows by whether an integral from `first_column` on exceeds `_MAX_FLOAT32_INTEGRAL`.

    Returns the indices of the large and the small rows, then their integrals in float64 and float32.
    """
    column_count = raw_integrals.shape[1] - first_column
    large_counts = np.zeros(len(raw_integrals), np.int64)
    for row in range(len(raw_integrals)):
        source = raw_integrals[row, first_column:]
        large_count = 0
        for k in range(column_count):
            large_count += abs(source[k]) > _MAX_FLOAT32_INTEGRAL
        large_counts[row] = large_count
    large_rows = np.flatnonzero(large_counts)
    small_rows = np.flatnonzero(large_counts == 0)
    large_integrals = np.empty((len(large_rows), column_count))
    small_integrals = np.empty((len(small_rows), column_count), np.float32)
    for n in range(len(large_rows)):
        source = raw_integrals[large_rows[n], first_column:]
        for k in range(column_count):
            large_integrals[n, k] = source[k]
    for n in range(len(small_rows)):
        source = raw_integrals[small_rows[n], first_column:]
        for k in range(column_count):
            small_integrals[n, k] = source[k]
    return large_rows, small_rows, large_integrals, small_integrals


@jit_kernel
def _store_rows(
    values: np.ndarray,
    rows: np.ndarray,
    remainder_row: np.ndarray,
    tensor: np.ndarray,
    squared_norms: np.ndarray,
) -> None:
    """Round `values` into `tensor[rows]`, and store the rounding error of each row with a `remainder_row`."""
    for n, row in enumerate(rows):
        source = values[n]
        target = tensor[row]
        total = 0.0
        for k in range(len(source)):
            target[k] = source[k]
            total += source[k] * source[k]
        squared_norms[row] += total
        if remainder_row[row] >= 0:
            remainder = tensor[remainder_row[row]]
            for k in range(len(source)):
                remainder[k] = source[k] - target[k]


@jit_kernel
def _sum_rows(block: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute `weights @ block` in float64."""
    total = np.zeros(block.shape[1])
    for row in range(len(block)):
        weight = weights[row]
        source = block[row]
        for k in range(len(total)):
            total[k] += weight * source[k]
    return total


@jit_kernel
def _add_columns(block: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add `block @ weights` to `out`, in float64."""
    for row in range(len(block)):
        source = block[row]
        total = 0.0
        for k in range(len(weights)):
            total += weights[k] * source[k]
        out[row] += total


@jit_kernel
def _half_transform_tensor(
    tensor: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
    partner_aos: np.ndarray,
    mo_coeff: np.ndarray,
    start: int,
    stop: int,
) -> np.ndarray:
    nao, nmo = mo_coeff.shape
    out = np.empty((nao, nmo, stop - start), np.float32)
    gathered_rows = np.empty((nao, stop - start), np.float32)
    gathered_coeff = np.empty((nao, nmo), np.float32)
    for mu in range(nao):
        partner_count = offsets[mu + 1] - offsets[mu]
        for n in range(partner_count):
            source, target = tensor[rows[offsets[mu] + n], start:stop], gathered_rows[n]
            for k in range(len(target)):
                target[k] = source[k]
            source, target = mo_coeff[partner_aos[offsets[mu] + n]], gathered_coeff[n]
            for k in range(len(target)):
                target[k] = source[k]
        np.dot(gathered_coeff[:partner_count].T, gathered_rows[:partner_count], out[mu])
    return out
