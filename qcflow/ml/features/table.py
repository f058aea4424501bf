"""The feature matrices of a list of molecules, with NumPy-style row indexing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from qcflow.errors import InputError
from qcflow.ml.features.blocks import count_block_columns, get_column_names
from qcflow.ml.features.molecule import SparseVector


@dataclass(frozen=True)
class FeatureTable:
    """Canonical SMILES, a sparse matrix for each block, and an error message for each row ('' if none)."""

    smiles: np.ndarray
    blocks: dict[str, csr_array]
    errors: np.ndarray

    def __len__(self) -> int:
        return len(self.smiles)

    def __getitem__(self, rows: np.ndarray | slice) -> "FeatureTable":
        indices = np.arange(len(self))[rows]
        blocks = {name: matrix[indices] for name, matrix in self.blocks.items()}
        return FeatureTable(self.smiles[indices], blocks, self.errors[indices])

    def to_dense_matrix(self, columns: Sequence[str]) -> np.ndarray:
        """Return `columns` as a dense float32 matrix. An undefined descriptor is NaN."""
        matrix = np.empty((len(self), len(columns)), np.float32)
        column_blocks = np.array([column.partition(":")[0] for column in columns])
        for block in set(column_blocks):
            output_indices = np.flatnonzero(column_blocks == block).tolist()
            index_by_name = {name: index for index, name in enumerate(get_column_names(block))}
            block_columns = [columns[index] for index in output_indices]
            if missing_columns := [name for name in block_columns if name not in index_by_name]:
                raise InputError(
                    f"the model uses the feature {missing_columns[0]}, which the installed RDKit does not "
                    "compute; install the RDKit version named in model.json, or retrain the model"
                )
            block_indices = [index_by_name[name] for name in block_columns]
            matrix[:, output_indices] = self.blocks[block][:, block_indices].toarray()
        return matrix


def list_block_columns(blocks: Sequence[str]) -> list[str]:
    return [name for block in blocks for name in get_column_names(block)]


def stack_vectors(block: str, vectors: Sequence[SparseVector | None]) -> csr_array:
    """Stack `vectors` as the rows of a sparse matrix. None gives an empty row."""
    empty_vector = np.empty(0, np.int32), np.empty(0, np.float32)
    columns, values = zip(empty_vector, *(vector or empty_vector for vector in vectors), strict=True)
    indptr = np.cumsum([len(row) for row in columns])
    return csr_array(
        (np.concatenate(values), np.concatenate(columns), indptr), (len(vectors), count_block_columns(block))
    )
