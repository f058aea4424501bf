import os
from types import SimpleNamespace

import cupy
from pyscf import df, dft


class KS:
    def __init__(self, mol, xc):
        self.mol = mol
        self._mf = dft.KS(mol, xc=xc)
        self.grids = self._mf.grids

    def density_fit(self, auxbasis=None, with_df=None):
        self._mf = self._mf.density_fit(auxbasis, with_df)
        self.with_df = self._mf.with_df
        return self

    def get_hcore(self):
        return cupy.ndarray(self._mf.get_hcore())

    def make_rdm1(self, mo_coeff, mo_occ):
        return cupy.ndarray(self._mf.make_rdm1(mo_coeff.host_array, mo_occ.host_array))

    def get_veff(self, mol, dm):
        veff = self._mf.get_veff(mol, dm.host_array)
        error_eh = float(os.environ.get("FAKE_GPU_ERROR_EH", 0))
        return cupy.ndarray(veff, ecoul=veff.ecoul, exc=veff.exc + error_eh)

    def gen_response(self, mo_coeff, mo_occ, **options):
        apply_response = self._mf.gen_response(mo_coeff.host_array, mo_occ.host_array, **options)
        return lambda dms: cupy.ndarray(apply_response(dms.host_array))

    def nuc_grad_method(self):
        def compute_gradient():
            cupy.cuda.get_allocator()(int(os.environ.get("FAKE_GPU_GRADIENT_MB", 0)) * 2**20)
            assert self.with_df.auxmol is not None, "GPU4PySCF's gradient does not build auxmol"
            # PySCF's range-separated gradient requires `_mf` and its `with_df` to share one `Mole`.
            self._mf.with_df = df.DF(self.mol, self.with_df.auxbasis).build()
            for name in ("mo_coeff", "mo_occ", "mo_energy"):
                setattr(self._mf, name, getattr(self, name).host_array)
            return self._mf.nuc_grad_method().set(grid_response=gradient_method.grid_response).kernel()

        gradient_method = SimpleNamespace(grid_response=False, kernel=compute_gradient)
        return gradient_method
