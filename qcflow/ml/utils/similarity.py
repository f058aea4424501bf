"""Similarity measures between molecular fingerprints."""

import numba
import numpy as np
from scipy.sparse import csr_array

_ROW_BATCH_SIZE = 256


class MinMaxSimilarity:
    """Min-max similarity (Σmin / Σmax) to the rows of `reference`.

    For bit vectors it equals the Tanimoto similarity. Two empty rows have similarity 1.
    """

    def __init__(self, reference: csr_array) -> None:
        reference_csc = reference.tocsc()
        self._csc_arrays = (
            reference_csc.indptr.astype(np.int64),
            reference_csc.indices.astype(np.uint32),
            reference_csc.data,
        )
        self._row_sums = reference.sum(axis=1, dtype=np.float32)

    def compute_similarity(self, rows: csr_array) -> np.ndarray:
        out = np.zeros((rows.shape[0], len(self._row_sums)), np.float32)
        _compute_min_max_similarity(
            rows.indptr.astype(np.int64),
            rows.indices.astype(np.int64),
            rows.data,
            *self._csc_arrays,
            self._row_sums,
            out,
        )
        return out

    def find_nearest(self, rows: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row, the index of the most similar reference row and that similarity."""
        nearest_indices = np.empty(rows.shape[0], int)
        max_similarities = np.empty(rows.shape[0])
        for batch in make_row_slices(rows.shape[0]):
            similarity = self.compute_similarity(rows[batch])
            nearest_indices[batch] = similarity.argmax(axis=1)
            max_similarities[batch] = similarity.max(axis=1)
        return nearest_indices, max_similarities


def compute_mean_tversky(bits: csr_array, alpha: float = 0.5, beta: float = 0.5) -> np.ndarray:
    """Return each row's mean Tversky similarity to the other rows.

    `alpha` weights the bits set only in that row, and `beta` those set only in the other row.
    """
    dense_bits = bits.toarray()
    bit_counts = dense_bits.sum(axis=1)
    means = np.empty(len(dense_bits))
    for batch in make_row_slices(len(dense_bits)):
        common_counts = dense_bits[batch] @ dense_bits.T
        denominator = (
            common_counts
            + alpha * (bit_counts[batch, None] - common_counts)
            + beta * (bit_counts - common_counts)
        )
        similarity = np.divide(
            common_counts, denominator, out=np.ones_like(common_counts), where=denominator > 0
        )
        means[batch] = (similarity.sum(axis=1) - 1) / max(len(dense_bits) - 1, 1)
    return means


def make_row_slices(row_count: int) -> list[slice]:
    """Split rows into batches whose similarities to a whole training set fit in the CPU cache."""
    return [
        slice(start, min(start + _ROW_BATCH_SIZE, row_count))
        for start in range(0, row_count, _ROW_BATCH_SIZE)
    ]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _compute_min_max_similarity(
    row_indptr: np.ndarray,
    column_indices: np.ndarray,
    values: np.ndarray,
    reference_indptr: np.ndarray,
    reference_row_indices: np.ndarray,
    reference_values: np.ndarray,
    reference_row_sums: np.ndarray,
    out: np.ndarray,
) -> None:
    epsilon = np.float32(1e-9)
    for row in range(len(out)):
        overlaps = out[row]
        row_sum = np.float32(0)
        for entry in range(row_indptr[row], row_indptr[row + 1]):
            value = values[entry]
            column = column_indices[entry]
            row_sum += value
            for j in range(np.uint64(reference_indptr[column]), np.uint64(reference_indptr[column + 1])):
                overlaps[reference_row_indices[j]] += min(value, reference_values[j])
        for j in range(len(overlaps)):
            overlaps[j] = (overlaps[j] + epsilon) / (row_sum + reference_row_sums[j] - overlaps[j] + epsilon)
