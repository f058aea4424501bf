"""The tuned engine: PySCF's Kohn-Sham solvers with the CPU backend's density fitting and XC grids."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pyscf import gto

from qcflow.engines.pyscf_base import PyscfEngineBase
from qcflow.engines.scf_result import ScfResult
from qcflow.engines.tuned.cpu.basis import pack_basis
from qcflow.engines.tuned.cpu.df import DensityFittingTensor
from qcflow.engines.tuned.cpu.df_basis import AuxiliaryBasis
from qcflow.engines.tuned.cpu.df_grad import compute_df_gradient
from qcflow.engines.tuned.cpu.numint import AtomicGrids, XcGrid
from qcflow.engines.tuned.cpu.tddft import create_tddft_solver
from qcflow.engines.tuned.cpu.workspace import Workspace
from qcflow.engines.tuned.exchange import COULOMB_OPERATOR, TwoElectronOperator, get_exact_exchange
from qcflow.engines.tuned.grid_levels import COARSE_GRID, FINE_GRID, MEDIUM_GRID, get_atomic_grid_sizes
from qcflow.engines.tuned.ks import TunedRKS, TunedUKS, factorize_density
from qcflow.geometry.symmetry import MirrorPlane
from qcflow.recipe import Limits, Method
from qcflow.resources import Resources

CachedValue = TypeVar("CachedValue")


class _NumericalSettings(NamedTuple):
    auxbasis: AuxiliaryBasis
    atomic_grids: AtomicGrids


class _GeometryTensors(NamedTuple):
    df_tensor: DensityFittingTensor
    exchange_tensor: DensityFittingTensor  # `df_tensor`, unless the functional is range-separated
    grid: XcGrid
    coarse_grid: XcGrid


class TunedEngine(PyscfEngineBase):
    """The default CPU engine. It caches the tensors of the last geometry for all charge states."""

    name = "tuned"

    def __init__(
        self, atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
    ) -> None:
        super().__init__(atomic_numbers, method, resources, limits)
        self._workspace = Workspace(resources, self._template_mol.nao)
        self._shells = pack_basis(self._template_mol)
        self._settings = _NumericalSettings(
            AuxiliaryBasis(self._template_mol), AtomicGrids(self._template_mol, self._shells, FINE_GRID)
        )
        self._curvature_settings = _NumericalSettings(
            AuxiliaryBasis(self._template_mol, reduced_auxbasis=True),
            AtomicGrids(self._template_mol, self._shells, MEDIUM_GRID),
        )
        self._coarse_atomic_grids = AtomicGrids(self._template_mol, self._shells, COARSE_GRID)
        self._exchange_weight, self._exchange_operator = get_exact_exchange(method.functional)
        self._tensor_cache: dict[str, tuple[tuple, Any]] = {}

    @contextmanager
    def use_coarse_numerics(self) -> Iterator[bool]:
        previous_settings = self._settings
        self._settings = self._curvature_settings
        try:
            yield True
        finally:
            self._settings = previous_settings

    def _get_tensors(self, positions: np.ndarray, mirror: MirrorPlane | None) -> _GeometryTensors:
        """Return the density-fitting tensors and the XC grids, building any not cached."""
        positions = np.array(positions, dtype=float, order="C")
        geometry_key = positions.tobytes()
        auxbasis, atomic_grids = self._settings

        def get_grid(name: str, atomic_grids: AtomicGrids) -> XcGrid:
            return self._get_or_build(
                name,
                (geometry_key, mirror, atomic_grids),
                lambda: XcGrid(atomic_grids, positions, mirror, self._workspace, name),
            )

        def get_df_tensor(operator: TwoElectronOperator) -> DensityFittingTensor:
            name = "df_tensor" if operator == COULOMB_OPERATOR else "exchange_tensor"
            return self._get_or_build(
                name,
                (geometry_key, auxbasis),
                lambda: DensityFittingTensor(
                    self._shells, auxbasis, operator, positions, self._workspace, name
                ),
            )

        return _GeometryTensors(
            get_df_tensor(COULOMB_OPERATOR),
            get_df_tensor(self._exchange_operator),
            get_grid("grid", atomic_grids),
            get_grid("coarse_grid", self._coarse_atomic_grids),
        )

    def _get_or_build(self, name: str, key: tuple, build_value: Callable[[], CachedValue]) -> CachedValue:
        if name not in self._tensor_cache or self._tensor_cache[name][0] != key:
            # The new tensor reuses the old one's buffer, so evict first in case the build is interrupted.
            self._tensor_cache.pop(name, None)
            self._tensor_cache[name] = key, build_value()
        return self._tensor_cache[name][1]

    def _create_mean_field(self, mol: gto.Mole, mirror: MirrorPlane | None) -> Any:
        mf: TunedRKS | TunedUKS = (TunedUKS if mol.spin else TunedRKS)(mol, self.method.functional)
        mf.density_fitting, mf.exchange_fitting, mf.grid, mf.coarse_grid = self._get_tensors(
            mol.atom_coords(), mirror
        )
        mf.exchange_weight = self._exchange_weight
        mf.grids.atom_grid = get_atomic_grid_sizes(mol)  # for the second-order solver's Hessian
        return mf

    def _compute_electronic_gradient(self, scf_result: ScfResult) -> np.ndarray:
        df_tensor, exchange_tensor, grid, _ = self._get_tensors(scf_result.positions, scf_result.mirror)
        mol = self.build_mol(scf_result.positions)
        dm_factors = factorize_density(scf_result.mo_coeff, scf_result.mo_occ)
        dms = np.array([factor @ factor.T for factor in dm_factors])
        gradient = compute_df_gradient(
            df_tensor, exchange_tensor, dm_factors, self._exchange_weight * len(dm_factors) / 2
        )
        gradient += grid.compute_gradient(self.method.functional, dms)

        dm = dms.sum(axis=0)
        weighted_coeff = scf_result.mo_coeff * (scf_result.mo_occ * scf_result.mo_energy)[:, None]
        energy_weighted_dm = (weighted_coeff @ scf_result.mo_coeff.transpose(0, 2, 1)).sum(axis=0)
        ao_gradient = mol.intor("int1e_ipovlp") * energy_weighted_dm - mol.intor("int1e_ipkin") * dm
        if mol.has_ecp():
            ao_gradient -= mol.intor("ECPscalar_ipnuc") * dm
            for atom_index in set(mol._ecpbas[:, gto.ATOM_OF]):
                with mol.with_rinv_at_nucleus(atom_index):
                    gradient[atom_index] += 2 * (mol.intor("ECPscalar_iprinv") * dm).sum(axis=(1, 2))
        gradient += 2 * np.add.reduceat(ao_gradient.sum(axis=2).T, mol.aoslice_by_atom()[:, 2])

        charges = mol.atom_charges()
        displacements = scf_result.positions[:, None] - scf_result.positions
        cubed_distances = (np.linalg.norm(displacements, axis=2) + np.eye(mol.natm)) ** 3
        repulsion_forces = (np.outer(charges, charges) / cubed_distances)[:, :, None] * displacements
        return gradient - repulsion_forces.sum(axis=1)

    def _create_tddft_solver(self, mf: Any, tda: bool) -> Any:
        return create_tddft_solver(mf, tda, self._workspace)
