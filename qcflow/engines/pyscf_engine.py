"""Unmodified density-fitted PySCF: the reference engine, and the tuned engine's fallback."""

from typing import Any

import numpy as np
from pyscf import df, dft, gto

from qcflow.engines.pyscf_base import PyscfEngineBase
from qcflow.engines.scf_result import ScfResult
from qcflow.geometry.symmetry import MirrorPlane

_KRYPTON_ATOMIC_NUMBER = 36


class PyscfEngine(PyscfEngineBase):
    """Covers every valid method, on PySCF's default grid. It does not use mirror planes."""

    name = "pyscf"

    def _create_mean_field(self, mol: gto.Mole, mirror: MirrorPlane | None) -> Any:
        return dft.KS(mol, xc=self.method.functional).density_fit(auxbasis=_make_auxbasis(mol))

    def _compute_electronic_gradient(self, scf_result: ScfResult) -> np.ndarray:
        gradient_method = self._restore_mean_field(scf_result, None).nuc_grad_method()
        gradient_method.grid_response = True
        return gradient_method.kernel()

    def _create_tddft_solver(self, mf: Any, tda: bool) -> Any:
        return mf.TDA() if tda else mf.TDDFT()


def _make_auxbasis(mol: gto.Mole) -> dict[str, Any]:
    auxbasis = dict(df.make_auxbasis(mol))
    # Beyond krypton, PySCF's default auxiliary basis assumes an ECP even if the orbital basis has none.
    for symbol in mol._basis:
        if gto.charge(symbol) > _KRYPTON_ATOMIC_NUMBER and symbol not in mol._ecp:
            auxbasis[symbol] = df.autoaux(mol)[symbol]
    return auxbasis
