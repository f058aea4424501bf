"""Singlet linear response in the molecular-orbital basis, for PySCF's TD-DFT solvers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pyscf.tdscf import rks

from qcflow.engines.tuned.cpu.df import DensityFittingTensor
from qcflow.engines.tuned.cpu.numint import XcGrid
from qcflow.engines.tuned.cpu.workspace import Workspace, split_range

_VECTOR_BATCH_SIZE = 8


def create_tddft_solver(mf: Any, tda: bool, workspace: Workspace) -> Any:
    """Create a PySCF TD-DFT or TDA solver that applies the response with the tensors of a `TunedRKS`."""
    response = _ResponseOperator(mf, workspace)
    gaps = response.gaps.ravel()
    solver = (rks.TDA if tda else rks.TDDFT)(mf)

    def apply_tda_matrix(vectors: np.ndarray) -> np.ndarray:
        x = np.reshape(vectors, (-1, *response.gaps.shape))
        return (
            response.gaps * x + response.apply_coulomb_and_xc(x) - response.apply_direct_exchange(x)
        ).reshape(len(x), -1)

    def apply_tddft_matrix(vectors: np.ndarray) -> np.ndarray:
        xy = np.reshape(vectors, (-1, 2, *response.gaps.shape))
        amplitudes = xy.reshape(-1, *response.gaps.shape)
        out = (response.gaps * amplitudes - response.apply_direct_exchange(amplitudes)).reshape(xy.shape)
        out += (
            response.apply_coulomb_and_xc(xy.sum(axis=1))[:, None]
            - response.apply_crossed_exchange(amplitudes).reshape(xy.shape)[:, ::-1]
        )
        out[:, 1] *= -1
        return out.reshape(len(xy), -1)

    solver.gen_vind = lambda _=None: (
        (apply_tda_matrix, gaps) if tda else (apply_tddft_matrix, np.concatenate([gaps, -gaps]))
    )
    return solver


class _ResponseOperator:
    """The terms of the A and B matrices, applied to amplitudes of shape (nvec, nocc, nvir)."""

    def __init__(self, mf: Any, workspace: Workspace) -> None:
        df_tensor: DensityFittingTensor = mf.density_fitting
        exchange_tensor: DensityFittingTensor = mf.exchange_fitting
        self._grid: XcGrid = mf.grid
        self._workspace = workspace
        self._exchange_weight = mf.exchange_weight
        is_occupied = mf.mo_occ > 0
        self._occupied_coeff = mf.mo_coeff[:, is_occupied]
        self._virtual_coeff = mf.mo_coeff[:, ~is_occupied]
        self.gaps = mf.mo_energy[~is_occupied] - mf.mo_energy[is_occupied, None]
        self._fxc = self._grid.eval_xc(mf.xc, np.array([mf.make_rdm1()]), deriv=2)[1][0, :, 0]

        nocc, nvir = self.gaps.shape
        naux = df_tensor.auxbasis.naux
        self._aux_slices = split_range(naux, 32)
        # "products0" and "products1" reuse the buffers of the density-fitting gradient.
        self._oo = workspace.allocate("products0", (naux, nocc, nocc), np.float32)
        self._ov = workspace.allocate("products1", (naux, nocc, nvir), np.float32)
        self._vv = workspace.allocate("virtual_products", (naux, nvir, nvir), np.float32)
        mo_coeff = np.hstack([self._occupied_coeff, self._virtual_coeff]).astype(np.float32)
        occupied = slice(nocc)
        virtual = slice(nocc, None)
        _transform_to_mos(
            exchange_tensor,
            mo_coeff,
            mo_coeff,
            [(self._oo, occupied, occupied), (self._ov, occupied, virtual), (self._vv, virtual, virtual)],
        )
        self._coulomb_ov = self._ov
        if df_tensor is not exchange_tensor:
            self._coulomb_ov = workspace.allocate("coulomb_products", (naux, nocc, nvir), np.float32)
            # Transforming the occupied index first is cheaper, and gives the blocks as [P, a, i].
            coulomb_vo = self._coulomb_ov.transpose(0, 2, 1)
            _transform_to_mos(df_tensor, mo_coeff, mo_coeff[:, occupied], [(coulomb_vo, virtual, occupied)])

    def apply_coulomb_and_xc(self, x: np.ndarray) -> np.ndarray:
        """Apply the Coulomb and XC kernels, which are the same in A and B."""
        amplitudes = x.reshape(len(x), -1).astype(np.float32)
        out = np.zeros(x.shape)
        for batch in self._workspace.iter_releasing_pages(split_range(len(self._coulomb_ov), 256)):
            ov = self._coulomb_ov[batch].reshape(-1, amplitudes.shape[1])
            out += 2.0 * ((amplitudes @ ov.T) @ ov).reshape(x.shape)
        for batch in split_range(len(x), _VECTOR_BATCH_SIZE):
            transition_dms = self._occupied_coeff @ x[batch] @ self._virtual_coeff.T
            densities = self._grid.eval_rho(transition_dms + transition_dms.transpose(0, 2, 1))
            potentials = np.einsum("xyg,nyg->nxg", self._fxc, densities)
            out[batch] += self._occupied_coeff.T @ self._grid.build_vxc(potentials) @ self._virtual_coeff
        return out

    def apply_direct_exchange(self, x: np.ndarray) -> np.ndarray:
        """Compute Σ (ij|ab) x[j, b], times the fraction of exact exchange."""
        return self._contract_exchange(x, self._oo, self._vv)

    def apply_crossed_exchange(self, x: np.ndarray) -> np.ndarray:
        """Compute Σ (ib|ja) x[j, b], times the fraction of exact exchange."""
        return self._contract_exchange(x.transpose(0, 2, 1), self._ov, self._ov)

    def _contract_exchange(self, x: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Compute Σ left[P] @ x @ right[P], times the fraction of exact exchange."""
        x = x.astype(np.float32)

        def accumulate_blocks(aux_slices: Iterable[slice]) -> np.ndarray:
            total = np.zeros((len(x), *self.gaps.shape))
            for aux_slice in aux_slices if self._exchange_weight else ():
                stacked_left = left[aux_slice].transpose(1, 0, 2).reshape(-1, left.shape[2])
                for amplitudes, out in zip(x, total, strict=True):
                    out += (stacked_left @ amplitudes).reshape(len(out), -1) @ right[aux_slice].reshape(
                        -1, right.shape[2]
                    )
            return total

        return self._exchange_weight * np.sum(
            self._workspace.map_partitions(accumulate_blocks, self._aux_slices), axis=0
        )


def _transform_to_mos(
    df_tensor: DensityFittingTensor,
    left_coeff: np.ndarray,
    right_coeff: np.ndarray,
    targets: Sequence[tuple[np.ndarray, slice, slice]],
) -> None:
    """Transform `df_tensor` to B[P, p, q], and fill each target array with its slices of p and q."""
    workspace = df_tensor.workspace

    def transform_block(block_index: int) -> None:
        columns = df_tensor.column_slices[block_index]
        for column_slice in workspace.iter_releasing_pages(split_range(columns.stop - columns.start, 32)):
            half_transformed = df_tensor.half_transform_block(right_coeff, block_index, column_slice)
            mo_tensor = (
                (left_coeff.T @ half_transformed.reshape(len(half_transformed), -1))
                .reshape(-1, *half_transformed.shape[1:])
                .transpose(2, 0, 1)
            )
            for target, left_slice, right_slice in targets:
                target[columns][column_slice] = mo_tensor[:, left_slice, right_slice]

    workspace.map_blocks(transform_block, range(len(df_tensor.column_slices)))
