"""The nuclear gradient of the density-fitted terms."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qcflow.engines.tuned.cpu.basis import PackedBasis
from qcflow.engines.tuned.cpu.df import DensityFittingTensor
from qcflow.engines.tuned.cpu.integrals import ShellPairs, add_integral_gradient
from qcflow.engines.tuned.cpu.workspace import jit_kernel, split_range

_PRODUCTS_PER_BLOCK = 1536
_AO_BATCH_SIZE = 24
_ELEMENTS_PER_READ = 2**24

PairRange = tuple[int, int]


def compute_df_gradient(
    df_tensor: DensityFittingTensor,
    exchange_tensor: DensityFittingTensor,
    dm_factors: Sequence[np.ndarray],
    exchange_weight: float,
) -> np.ndarray:
    """Compute the nuclear gradient, shape (natm, 3) in Eh/bohr, of the density-fitted energy.

    That energy is nuclear attraction + Coulomb - exchange_weight / 2 * Σ (ij|ij), where i and j run over the
    columns of each of `dm_factors`. The integrals (ij|ij) are those of `exchange_tensor`.
    """
    dm = np.sum([factor @ factor.T for factor in dm_factors], axis=0)
    if exchange_tensor is df_tensor:
        return _compute_tensor_gradient(df_tensor, dm, dm_factors, exchange_weight)
    coulomb_gradient = _compute_tensor_gradient(df_tensor, dm, dm_factors, exchange_weight=0.0)
    exchange_gradient = _compute_tensor_gradient(
        exchange_tensor, np.zeros_like(dm), dm_factors, exchange_weight
    )
    return coulomb_gradient + exchange_gradient


def _compute_tensor_gradient(
    df_tensor: DensityFittingTensor, dm: np.ndarray, dm_factors: Sequence[np.ndarray], exchange_weight: float
) -> np.ndarray:
    """Compute the gradient of the attraction and Coulomb energy of `dm`, and the exchange of `dm_factors`."""
    auxbasis = df_tensor.auxbasis
    atom_count = len(df_tensor.positions)
    fit_coefficients = df_tensor.compute_fit_coefficients(dm)
    packed_dm = df_tensor.pack_matrix(dm)
    dm_factors = [factor.astype(np.float32) for factor in dm_factors if exchange_weight and factor.size]
    products = [
        _fit_orbital_products(df_tensor, factor, f"products{spin}") for spin, factor in enumerate(dm_factors)
    ]
    source_weights = np.concatenate([np.ones(atom_count), fit_coefficients])

    def compute_pair_weights(block: PairRange) -> np.ndarray:
        rows = df_tensor.pairs.get_row_slice(block)
        weights = np.multiply.outer(packed_dm[rows], source_weights)
        ao_indices, left_indices = np.unique(df_tensor.pairs.ao_indices[0, rows], return_inverse=True)
        scale = exchange_weight * df_tensor.row_multiplicities[rows] * df_tensor.is_significant_row[rows]
        for factor, product in zip(dm_factors, products, strict=True):
            right_coefficients = factor[df_tensor.pairs.ao_indices[1, rows]]
            for ao_slice in split_range(len(ao_indices), _AO_BATCH_SIZE):
                half_transformed = _back_transform_products(df_tensor, factor[ao_indices[ao_slice]], product)
                _subtract_exchange(
                    half_transformed, left_indices - ao_slice.start, right_coefficients, scale, weights
                )
        return weights

    gradient = _contract_integral_derivatives(
        df_tensor, df_tensor.shells, df_tensor.pairs, df_tensor.pair_blocks, compute_pair_weights
    )
    gram_matrix = _compute_gram_matrix(df_tensor, products)

    def compute_metric_weights(block: PairRange) -> np.ndarray:
        columns = auxbasis.get_block_columns(block)
        weights = 0.5 * (
            exchange_weight * gram_matrix[columns] - np.outer(fit_coefficients[columns], fit_coefficients)
        )
        return np.pad(weights, ((0, 0), (atom_count, 0)))

    return gradient + _contract_integral_derivatives(
        df_tensor, auxbasis.shells, auxbasis.pairs, auxbasis.pair_blocks, compute_metric_weights
    )


def _contract_integral_derivatives(
    df_tensor: DensityFittingTensor,
    shells: PackedBasis,
    pairs: ShellPairs,
    blocks: Sequence[PairRange],
    compute_weights: Callable[[PairRange], np.ndarray],
) -> np.ndarray:
    """Compute the gradient of the weighted sum of the integrals between `pairs` and every source."""
    atom_count = len(df_tensor.positions)

    def accumulate_blocks(partition: Iterable[PairRange]) -> np.ndarray:
        atom_gradient = np.zeros((atom_count, 3))
        column_gradient = np.zeros((3, atom_count + df_tensor.auxbasis.naux))
        for block in partition:
            add_integral_gradient(
                shells,
                pairs,
                df_tensor.sources,
                df_tensor.positions,
                *block,
                compute_weights(block),
                atom_gradient,
                column_gradient,
            )
        np.add.at(atom_gradient, df_tensor.auxbasis.atom_of_column, column_gradient.T)
        return atom_gradient

    return np.sum(df_tensor.workspace.map_partitions(accumulate_blocks, blocks), axis=0)


def _fit_orbital_products(
    df_tensor: DensityFittingTensor, dm_factor: np.ndarray, buffer_name: str
) -> np.ndarray:
    """Compute the fit coefficients [i, j, P] of each product of two columns of `dm_factor`."""
    orbital_count = dm_factor.shape[1]
    products = df_tensor.workspace.allocate(
        buffer_name, (orbital_count, orbital_count, df_tensor.auxbasis.naux), np.float32
    )

    def transform_block(block_index: int) -> None:
        for column_slice in df_tensor.split_block_columns(block_index, orbital_count):
            half_transformed = df_tensor.half_transform_block(dm_factor, block_index, column_slice)
            target = products[:, :, df_tensor.column_slices[block_index]]
            # Only the lower triangle is required, and it is computed in slices of rows.
            for index_slice in df_tensor.workspace.iter_releasing_pages(split_range(orbital_count, 32)):
                leading_columns = half_transformed.reshape(len(half_transformed), -1)[
                    :, : index_slice.stop * half_transformed.shape[2]
                ]
                target[index_slice, : index_slice.stop, column_slice] = (
                    dm_factor[:, index_slice].T @ leading_columns
                ).reshape(-1, index_slice.stop, half_transformed.shape[2])

    df_tensor.workspace.map_blocks(transform_block, range(len(df_tensor.column_slices)))
    inverse_factors = [
        df_tensor.inverse_cholesky[index_slice, index_slice.start :].T.astype(np.float32)
        for index_slice in df_tensor.column_slices
    ]

    def apply_inverse_cholesky(pair_indices: tuple[np.ndarray, np.ndarray]) -> None:
        coefficients = products[pair_indices]
        for index_slice, matrix in zip(df_tensor.column_slices, inverse_factors, strict=True):
            coefficients[:, index_slice] = coefficients[:, index_slice.start :] @ matrix
        products[pair_indices] = products[pair_indices[::-1]] = coefficients

    df_tensor.workspace.map_blocks(apply_inverse_cholesky, _split_lower_triangle(orbital_count))
    return products


def _back_transform_products(
    df_tensor: DensityFittingTensor, mo_coeff: np.ndarray, products: np.ndarray
) -> np.ndarray:
    """Transform one index of `products` to the AOs μ that are the rows of `mo_coeff`: [μ, j, P]."""
    half_transformed = np.empty((len(mo_coeff), *products.shape[1:]), np.float32)
    for orbital_slice in df_tensor.workspace.iter_releasing_pages(
        split_range(len(products), max(_ELEMENTS_PER_READ // products[0].size, 1))
    ):
        np.matmul(mo_coeff, products[orbital_slice], half_transformed[:, orbital_slice].transpose(1, 0, 2))
    return half_transformed


def _compute_gram_matrix(df_tensor: DensityFittingTensor, products: Sequence[np.ndarray]) -> np.ndarray:
    """Compute G[P, Q] = Σ products[i, j, P] products[i, j, Q], summed over i, j and spin."""
    gram_matrix = np.zeros((df_tensor.auxbasis.naux,) * 2)
    for product in products:
        for i, j in df_tensor.workspace.iter_releasing_pages(_split_lower_triangle(len(product))):
            pair_rows = product[i, j]
            pair_rows[i != j] *= np.float32(np.sqrt(2))
            gram_matrix += pair_rows.T @ pair_rows
    return gram_matrix


def _split_lower_triangle(orbital_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Split the index pairs with i >= j into blocks."""
    i, j = np.tril_indices(orbital_count)
    return [(i[pair_slice], j[pair_slice]) for pair_slice in split_range(len(i), _PRODUCTS_PER_BLOCK)]


@jit_kernel
def _subtract_exchange(
    half_transformed: np.ndarray,
    left_indices: np.ndarray,
    right_coefficients: np.ndarray,
    scale: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Subtract the exchange term from the trailing (auxiliary) columns of each row of `weights`.

    The term is `scale[row] * right_coefficients[row] @ half_transformed[left_indices[row]]`.
    """
    first_column = weights.shape[1] - half_transformed.shape[2]
    for mu in range(len(half_transformed)):
        rows = np.flatnonzero((left_indices == mu) & (scale != 0))
        exchange_rows = np.dot(right_coefficients[rows], half_transformed[mu])
        for n, row in enumerate(rows):
            source = exchange_rows[n]
            target = weights[row, first_column:]
            factor = scale[row]
            for k in range(len(source)):
                target[k] -= factor * source[k]
