"""PySCF's Kohn-Sham solvers, with all integrals and grid quadrature computed by GPU4PySCF.

The grid and auxiliary basis are those of the CPU engine that the recipe selects, so that a record started on
one device can be completed on the other. This module returns only NumPy arrays.
"""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from pyscf import df, dft, gto, lib

# isort: split
# Imported after pyscf.dft, since both packages ship a libpbc.so.
import cupy
from gpu4pyscf import dft as gpu_dft

from qcflow.engines.gpu_memory import set_device_memory_budget
from qcflow.engines.pyscf_engine import PyscfEngine
from qcflow.engines.scf_result import ScfResult
from qcflow.engines.tuned.auxbasis import make_auxbasis
from qcflow.engines.tuned.grid_levels import get_atomic_grid_sizes
from qcflow.geometry.symmetry import MirrorPlane
from qcflow.recipe import Limits, Method
from qcflow.resources import Resources

# The status names of the CUDA runtime, the driver, cuBLAS and cuSOLVER.
_ALLOCATION_FAILURE_PATTERN = re.compile(
    "cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED"
)


@contextmanager
def _translate_allocation_errors() -> Iterator[None]:
    """Re-raise CUDA allocation failures as MemoryError.

    CuPy raises MemoryError only from its memory pool, which GPU4PySCF bypasses for arrays over 100 MB.
    """
    try:
        yield
    except RuntimeError as error:
        if _ALLOCATION_FAILURE_PATTERN.search(str(error)):
            raise MemoryError(f"the GPU is out of memory: {error}") from error
        raise


class Gpu4PyscfEngine(PyscfEngine):
    """The GPU engine. It caches the density-fitting integrals of the last geometry for all charge states.

    `use_tuned_numerics` selects the grid and auxiliary basis of the tuned engine instead of PySCF's.
    """

    name = "gpu4pyscf"
    device = "gpu"

    def __init__(
        self,
        atomic_numbers: np.ndarray,
        method: Method,
        resources: Resources,
        limits: Limits,
        *,
        use_tuned_numerics: bool,
    ) -> None:
        super().__init__(atomic_numbers, method, resources, limits)
        mol = self._template_mol
        # Always explicit, since GPU4PySCF's default auxiliary basis differs from PySCF's.
        self._auxbasis = (
            make_auxbasis(mol)
            if use_tuned_numerics
            else super()._create_mean_field(mol, None).with_df.auxbasis
        )
        self._grid_sizes = get_atomic_grid_sizes(mol) if use_tuned_numerics else {}
        self._cached_df: tuple[bytes, Any] | None = None
        _release_gpu_memory()  # the memory pool still holds the previous molecule's arrays
        set_device_memory_budget(resources.device_memory_mb)
        self._has_memory_budget = resources.device_memory_mb is not None

    def _create_mean_field(self, mol: gto.Mole, mirror: MirrorPlane | None) -> Any:
        mf = (_GpuUKS if mol.spin else _GpuRKS)(mol, self.method.functional)
        mf.gpu_mf = self._create_gpu_mean_field(mol)
        return mf

    @_translate_allocation_errors()
    def _compute_electronic_gradient(self, scf_result: ScfResult) -> np.ndarray:
        mf = self._restore_mean_field(scf_result, None)
        for name in ("mo_coeff", "mo_occ", "mo_energy"):
            setattr(mf.gpu_mf, name, _to_gpu(getattr(mf, name)))
        gradient_method = mf.gpu_mf.nuc_grad_method()
        gradient_method.grid_response = True
        return cupy.asnumpy(gradient_method.kernel())

    @_translate_allocation_errors()
    def _create_gpu_mean_field(self, mol: gto.Mole) -> Any:
        geometry_key = mol.atom_coords().tobytes()
        if self._cached_df and self._cached_df[0] != geometry_key:
            # Free the old integrals first: GPU memory may not fit both the old and the new.
            self._cached_df[1].reset()
            self._cached_df = None
        gpu_mf = gpu_dft.KS(mol, xc=self.method.functional)
        gpu_mf = gpu_mf.density_fit(
            auxbasis=self._auxbasis, with_df=self._cached_df[1] if self._cached_df else None
        )
        gpu_mf.grids.atom_grid = self._grid_sizes
        if self._cached_df is None:
            # The gradient requires `auxmol`. After a restart, no SCF has run to build it.
            gpu_mf.with_df.auxmol = df.addons.make_auxmol(mol, self._auxbasis)
            if self._has_memory_budget:
                # Raise MemoryError rather than move the integrals to the host, whose memory is also shared.
                gpu_mf.with_df.use_gpu_memory = True
            self._cached_df = geometry_key, gpu_mf.with_df
        return gpu_mf


class GpuKohnShamMixin:
    """Delegates every expensive method of a PySCF mean field to `gpu_mf`, its GPU4PySCF equivalent."""

    _keys = frozenset({"gpu_mf"})
    gpu_mf: Any
    mol: gto.Mole
    mo_coeff: Any
    mo_occ: Any

    @_translate_allocation_errors()
    def get_hcore(self, mol: gto.Mole | None = None) -> np.ndarray:
        return cupy.asnumpy(self.gpu_mf.get_hcore())

    @_translate_allocation_errors()
    def get_veff(self, mol: gto.Mole, dm: Any, *_: object, **__: object) -> np.ndarray:
        # Pass the orbitals if `dm` is tagged with them, so that GPU4PySCF need not factorise it.
        if np.ndim(getattr(dm, "mo_coeff", ())) == np.ndim(dm):
            gpu_dm = self.gpu_mf.make_rdm1(_to_gpu(dm.mo_coeff), _to_gpu(dm.mo_occ))
        else:
            gpu_dm = _to_gpu(dm)
        veff = self.gpu_mf.get_veff(self.gpu_mf.mol, gpu_dm)
        return lib.tag_array(
            cupy.asnumpy(veff), ecoul=float(veff.ecoul), exc=float(veff.exc), vj=None, vk=None
        )

    @_translate_allocation_errors()
    def gen_response(
        self, mo_coeff: Any = None, mo_occ: Any = None, **options: Any
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the response function of the second-order and TD-DFT solvers, which run on the CPU."""
        orbitals = (self.mo_coeff, self.mo_occ) if mo_coeff is None else (mo_coeff, mo_occ)
        options.pop("max_memory", None)  # a limit on host memory
        apply_response = self.gpu_mf.gen_response(*map(_to_gpu, orbitals), **options)
        return _translate_allocation_errors()(lambda dms: cupy.asnumpy(apply_response(_to_gpu(dms))))


class _GpuRKS(GpuKohnShamMixin, dft.rks.RKS):
    pass


class _GpuUKS(GpuKohnShamMixin, dft.uks.UKS):
    pass


def _to_gpu(array: Any) -> Any:
    return cupy.asarray(np.ascontiguousarray(array, dtype=float))


def _release_gpu_memory() -> None:
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
