"""PySCF's Kohn-Sham classes, with the Fock matrix built by the protocols of `backend`.

Within one SCF, the Coulomb term accounts for 90% of the change in the Fock matrix. The incremental Fock build
therefore computes the full potential at one reference density. It approximates the subsequent change of
exchange and correlation with a coarse grid and a third of the auxiliary functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pyscf import dft, gto, lib
from pyscf.dft import numint

from qcflow.engines.tuned.backend import DensityFittingBackend, XcGridBackend
from qcflow.engines.tuned.exchange import get_exact_exchange

# The error in the orbital gradient, in Eh per unit change of density, at B3LYP's fraction of exact exchange.
# It is 0.001 to 0.002 after a geometry step, and up to 0.006 after an ionisation.
_INCREMENTAL_FOCK_ERROR = 0.006
_B3LYP_EXCHANGE_WEIGHT = 0.2


class XcContribution(NamedTuple):
    energy: float
    potentials: np.ndarray


class ReferenceDensity(NamedTuple):
    dms: np.ndarray
    correction: XcContribution  # the exact minus the approximate contribution, at `dms`


class _GlobalHybridNumInt(numint.NumInt):
    """Reports every functional as a global hybrid, since `get_jk` includes the range separation in K.

    PySCF's response function would otherwise request the short- and long-range parts separately.
    """

    def rsh_and_hybrid_coeff(self, xc_code: str, spin: int = 0) -> tuple[float, float, float]:
        weight = get_exact_exchange(xc_code).weight
        return 0.0, weight, weight


class TunedKohnShamMixin:
    """Overrides the Fock build of a PySCF Kohn-Sham class. The engine sets the attributes.

    Attributes
    ----------
    density_fitting : DensityFittingBackend
        Builds the core Hamiltonian, Coulomb and exchange matrices.
    exchange_fitting : DensityFittingBackend, optional
        Builds the exchange matrix instead, with the operator of a range-separated functional.
    grid, coarse_grid : XcGridBackend
        The grids of the full potential and of its incremental change.
    exchange_weight : float
        The functional's fraction of exact exchange; the larger one, if it is range-separated.
    """

    _keys = frozenset({"density_fitting", "exchange_fitting", "grid", "coarse_grid", "exchange_weight"})
    density_fitting: DensityFittingBackend
    exchange_fitting: DensityFittingBackend | None = None
    grid: XcGridBackend
    coarse_grid: XcGridBackend
    exchange_weight: float
    mol: gto.Mole
    xc: str
    _is_incremental = False
    _overlap: np.ndarray | None = None
    _reference_density: ReferenceDensity | None = None

    def __init__(self, mol: gto.Mole, xc: str) -> None:
        super().__init__(mol, xc)  # type: ignore[call-arg]
        self._numint = _GlobalHybridNumInt()

    @contextmanager
    def use_incremental_fock(self) -> Iterator[Callable[[np.ndarray], float]]:
        """Build Fock matrices incrementally within the context, with the next density as the reference.

        Yields a function that estimates the resulting error in the orbital gradient at a density, in Eh.
        """
        overlap = self.get_ovlp()

        def estimate_error(dm: np.ndarray) -> float:
            assert self._reference_density is not None
            dm_change = (
                np.reshape(dm, self._reference_density.dms.shape) - self._reference_density.dms
            ) @ overlap
            change_norm = np.sqrt(abs(np.vdot(dm_change, dm_change.transpose(0, 2, 1))))
            return (
                _INCREMENTAL_FOCK_ERROR * max(self.exchange_weight / _B3LYP_EXCHANGE_WEIGHT, 1) * change_norm
            )

        self._is_incremental = True
        try:
            yield estimate_error
        finally:
            self._is_incremental = False
            self._reference_density = None

    def kernel(self, dm0: np.ndarray | None = None) -> float:
        with self.density_fitting.limit_library_threads():
            return super().kernel(dm0)  # type: ignore[misc]

    def get_ovlp(self, mol: gto.Mole | None = None) -> np.ndarray:
        if self._overlap is None:
            self._overlap = self.mol.intor_symmetric("int1e_ovlp")
        return self._overlap

    def get_hcore(self, mol: gto.Mole | None = None) -> np.ndarray:
        return self.density_fitting.get_hcore(self.mol)

    def get_veff(self, mol: gto.Mole, dm: np.ndarray, *_: object, **__: object) -> np.ndarray:
        dms = np.array(dm).reshape(-1, *dm.shape[-2:])
        total_dm = dms.sum(axis=0)
        vj = self.density_fitting.get_j(total_dm)
        xc_energy, potentials = self._build_xc(dm, dms)
        veff = self.grid.symmetrize_matrices(vj + potentials).reshape(dm.shape)
        return lib.tag_array(veff, ecoul=np.vdot(total_dm, vj) / 2, exc=xc_energy, vj=None, vk=None)

    def get_jk(
        self, mol: gto.Mole, dm: np.ndarray, *_: object, **__: object
    ) -> tuple[np.ndarray, np.ndarray]:
        """Build J and K of symmetric `dm`, as required by the second-order solver."""
        dm = np.asarray(dm)
        vj = np.array([self.density_fitting.get_j(matrix) for matrix in dm.reshape(-1, *dm.shape[-2:])])
        return vj.reshape(dm.shape), self._build_exchange(dm).reshape(dm.shape)

    def _build_xc(self, dm: Any, dms: np.ndarray) -> XcContribution:
        if not self._is_incremental:
            return self._compute_xc_contribution(dm, dms, approximate=False)
        approximate_xc = self._compute_xc_contribution(dm, dms, approximate=True)
        if self._reference_density is None:
            exact_xc = self._compute_xc_contribution(dm, dms, approximate=False)
            correction = XcContribution(
                exact_xc.energy - approximate_xc.energy, exact_xc.potentials - approximate_xc.potentials
            )
            self._reference_density = ReferenceDensity(dms, correction)
        energy, potentials = self._reference_density.correction
        energy += np.vdot(self.grid.symmetrize_matrices(potentials), dms - self._reference_density.dms)
        return XcContribution(approximate_xc.energy + energy, approximate_xc.potentials + potentials)

    def _compute_xc_contribution(self, dm: Any, dms: np.ndarray, approximate: bool) -> XcContribution:
        grid = self.coarse_grid if approximate else self.grid
        energies, potentials = grid.eval_xc(self.xc, grid.symmetrize_matrices(dms))
        vk = np.zeros_like(dms)
        if self.exchange_weight:
            vk = self._build_exchange(dm, approximate) * (-self.exchange_weight * len(dms) / 2)
        return XcContribution(energies.sum() + np.vdot(dms, vk) / 2, grid.build_vxc(potentials) + vk)

    def _build_exchange(self, dm: Any, approximate: bool = False) -> np.ndarray:
        backend = self.exchange_fitting or self.density_fitting
        if hasattr(dm, "mo_coeff"):
            return backend.get_k(factorize_density(dm.mo_coeff, dm.mo_occ), approximate)
        eigenvalues, eigenvectors = np.linalg.eigh(dm)
        positive_factors, negative_factors = (
            factorize_density(eigenvectors, sign * eigenvalues) for sign in (1, -1)
        )
        positive_vk = backend.get_k(positive_factors, approximate)
        return positive_vk - backend.get_k(negative_factors, approximate)


class TunedRKS(TunedKohnShamMixin, dft.rks.RKS):
    pass


class TunedUKS(TunedKohnShamMixin, dft.uks.UKS):
    pass


def factorize_density(mo_coeff: np.ndarray, mo_occ: np.ndarray) -> list[np.ndarray]:
    """Return a `factor` of shape (nao, nocc) for each spin, such that `dm = factor @ factor.T`."""
    mo_occ = np.reshape(mo_occ, (-1, np.shape(mo_occ)[-1]))
    mo_coeff = np.reshape(mo_coeff, (len(mo_occ), -1, mo_occ.shape[1]))
    return [
        spin_coeff[:, spin_occ > 1e-10] * np.sqrt(spin_occ[spin_occ > 1e-10])
        for spin_coeff, spin_occ in zip(mo_coeff, mo_occ, strict=True)
    ]
