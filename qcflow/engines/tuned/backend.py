"""The two protocols from which `ks` builds the Fock matrix.

An implementation belongs to one geometry. Arguments and results are float64 NumPy arrays on the host, in
atomic units and in PySCF's order of spherical AOs. `nspin` is 1 for the total density of a closed shell,
and 2 for alpha and beta densities.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from pyscf import gto


class DensityFittingBackend(Protocol):
    """The core Hamiltonian, and density-fitted Coulomb and exchange matrices."""

    def get_hcore(self, mol: gto.Mole) -> np.ndarray:
        """Build the core Hamiltonian.

        The nuclear attraction must omit the same AO products as `get_j`, so that the two errors cancel.

        Parameters
        ----------
        mol : pyscf.gto.Mole
            The molecule, at this object's geometry.

        Returns
        -------
        ndarray, shape (nao, nao)
            Kinetic energy, nuclear attraction and any effective core potential, in Eh.
        """

    def get_j(self, dm: np.ndarray) -> np.ndarray:
        """Build the Coulomb matrix.

        Parameters
        ----------
        dm : ndarray, shape (nao, nao)
            A symmetric density matrix, which need not be positive semidefinite.

        Returns
        -------
        ndarray, shape (nao, nao)
            J[μ, ν] = Σ (μν|λσ) dm[λ, σ], in Eh.
        """

    def get_k(self, dm_factors: Sequence[np.ndarray], approximate: bool = False) -> np.ndarray:
        """Build the exchange matrix of each density `dm = factor @ factor.T`.

        Parameters
        ----------
        dm_factors : sequence of ndarray, each of shape (nao, nocc)
            Orbitals scaled by the square roots of their occupations. `nocc` may differ, and may be 0.
        approximate : bool
            Allows a cheaper fit, which needs to be accurate only for the change of K within one SCF.

        Returns
        -------
        ndarray, shape (len(dm_factors), nao, nao)
            K[μ, ν] = Σ (μλ|νσ) dm[λ, σ] in Eh, not scaled by the fraction of exact exchange. The integrals
            are those of the two-electron operator for which this object was built.
        """

    def limit_library_threads(self) -> AbstractContextManager:
        """Return the context in which an SCF runs.

        Returns
        -------
        context manager
            Limits any BLAS and OpenMP thread pools that would compete with the backend's threads.
        """


class XcGridBackend(Protocol):
    """The quadrature of a GGA's energy, potential and nuclear gradient.

    An axis of length 4 runs over the density and its x, y and z derivatives.
    """

    def symmetrize_matrices(self, matrices: np.ndarray) -> np.ndarray:
        """Average matrices with their mirror images, as required if the grid covers half of space.

        Parameters
        ----------
        matrices : ndarray, shape (..., nao, nao)
            Density or potential matrices.

        Returns
        -------
        ndarray, shape (..., nao, nao)
            The averages; `matrices` itself if the grid uses no mirror plane.
        """

    def eval_xc(self, xc_code: str, dms: np.ndarray, deriv: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate the semilocal part of a functional on the grid.

        Parameters
        ----------
        xc_code : str
            PySCF's code of the functional.
        dms : ndarray, shape (nspin, nao, nao)
            Symmetric density matrices that have the grid's mirror plane, if any.
        deriv : {1, 2}
            Order of the derivative: 1 for the potential, 2 for the TD-DFT kernel.

        Returns
        -------
        energies : ndarray, shape (ngrids,)
            Each point's contribution to the XC energy in Eh, including its quadrature weight.
        derivatives : ndarray, shape (nspin, 4, ngrids) or (nspin, 4, nspin, 4, ngrids)
            Derivatives of the energy density, without quadrature weights.
        """

    def build_vxc(self, potentials: np.ndarray) -> np.ndarray:
        """Integrate potentials on the grid into AO matrices.

        Parameters
        ----------
        potentials : ndarray, shape (nset, 4, ngrids)
            First derivatives of the energy density, as from `eval_xc`.

        Returns
        -------
        ndarray, shape (nset, nao, nao)
            Symmetric matrices in Eh, which the caller passes through `symmetrize_matrices`.
        """

    def compute_gradient(self, xc_code: str, dms: np.ndarray) -> np.ndarray:
        """Compute the nuclear gradient of the XC energy at fixed density matrices.

        Parameters
        ----------
        xc_code : str
            PySCF's code of the functional.
        dms : ndarray, shape (nspin, nao, nao)
            Symmetric density matrices that have the grid's mirror plane, if any.

        Returns
        -------
        ndarray, shape (natm, 3)
            The gradient in Eh/bohr, including the response of the grid's points and weights.
        """
