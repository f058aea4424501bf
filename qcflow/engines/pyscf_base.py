"""The part of `Engine` that all engines built on a PySCF mean-field object share."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from pyscf import gto
from pyscf.scf.uhf import spin_square

from qcflow.engines import scf
from qcflow.engines.ao_symmetry import get_ao_reflection
from qcflow.engines.base import TIGHT_SCF_TOLERANCE, Engine
from qcflow.engines.dispersion import compute_dispersion
from qcflow.engines.functionals import has_high_exact_exchange
from qcflow.engines.guess import project_orbitals
from qcflow.engines.method import build_template_mol
from qcflow.engines.scf_result import ScfResult
from qcflow.engines.stability import descend_instability
from qcflow.engines.tddft import solve_excitations
from qcflow.geometry.symmetry import MirrorPlane
from qcflow.recipe import Limits, Method, Spectrum
from qcflow.record import Excitations
from qcflow.resources import Resources

_SYMMETRIC_DENSITY_TOLERANCE = 0.01


class PyscfEngineBase(Engine):
    """Implements `Engine` with PySCF's solvers, and adds the dispersion correction.

    A subclass implements `_create_mean_field`, `_compute_electronic_gradient` and `_create_tddft_solver`. The
    parameters are those of `Engine`.
    """

    def __init__(
        self, atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
    ) -> None:
        super().__init__(atomic_numbers, method, resources, limits)
        self._template_mol = build_template_mol(self.atomic_numbers, method.basis)
        self._template_mol.max_memory = resources.memory_mb

    def run_scf(
        self,
        positions: np.ndarray,
        charge: int = 0,
        *,
        guess: ScfResult | None = None,
        mirror: MirrorPlane | None = None,
        tolerance: float = TIGHT_SCF_TOLERANCE,
    ) -> ScfResult:
        mf, orbitals = self._prepare_scf(positions, charge, guess, mirror)
        scf_iterate, repairs = scf.converge_scf(mf, orbitals, tolerance, self.limits.scf_cycles)
        return self._build_scf_result(mf, mirror, scf_iterate, repairs)

    def run_mom_scf(self, guess: ScfResult, tolerance: float, max_cycles: int) -> ScfResult:
        mf, orbitals = self._prepare_scf(guess.positions, guess.charge, guess, guess.mirror)
        assert orbitals is not None
        scf_iterate = scf.iterate_scf(scf.apply_mom(mf, orbitals), orbitals, tolerance, max_cycles)
        return self._build_scf_result(mf, guess.mirror, scf_iterate, ())

    def find_instability(self, scf_result: ScfResult) -> ScfResult | None:
        mf = self._restore_mean_field(scf_result, None)
        orbitals = (scf_result.mo_coeff, scf_result.mo_occ)
        mo_coeff = descend_instability(mf, orbitals, scf_result.mo_energy)
        if mo_coeff is None:
            return None
        return self.drop_broken_mirror(replace(scf_result, mo_coeff=mo_coeff))

    def drop_broken_mirror(self, guess: ScfResult) -> ScfResult:
        if guess.mirror is None:
            return guess
        image_indices, signs = get_ao_reflection(self._template_mol, guess.mirror.permutation)
        dms = (guess.mo_coeff * guess.mo_occ[:, None]) @ guess.mo_coeff.transpose(0, 2, 1)
        asymmetry = np.abs(dms - dms[:, image_indices][:, :, image_indices] * np.outer(signs, signs)).max()
        return guess if asymmetry < _SYMMETRIC_DENSITY_TOLERANCE else replace(guess, mirror=None)

    def compute_raw_gradient(self, scf_result: ScfResult) -> np.ndarray:
        _, dispersion_gradient = compute_dispersion(
            self.method, self.atomic_numbers, scf_result.positions, scf_result.charge
        )
        return self._compute_electronic_gradient(scf_result) + dispersion_gradient

    def compute_excitations(self, scf_result: ScfResult, spectrum: Spectrum) -> Excitations:
        # A transition density need not be mirror-symmetric.
        mf = self._restore_mean_field(scf_result, mirror=None)
        return solve_excitations(self._create_tddft_solver(mf, spectrum.tda), spectrum.cutoff_ev)

    def compute_dipole(self, scf_result: ScfResult) -> np.ndarray:
        mol = self.build_mol(scf_result.positions)
        dm = np.einsum(
            "spi,si,sqi->pq",
            scf_result.mo_coeff,
            scf_result.mo_occ,
            scf_result.mo_coeff,
            optimize=True,
        )
        nuclear_dipole = mol.atom_charges() @ scf_result.positions
        return nuclear_dipole - (mol.intor_symmetric("int1e_r") * dm).sum(axis=(1, 2))

    def compute_lowdin_orbitals(self, scf_result: ScfResult) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.build_mol(scf_result.positions).intor_symmetric("int1e_ovlp")
        )
        return (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T @ scf_result.mo_coeff

    def get_ao_ranges(self) -> np.ndarray:
        return self._template_mol.aoslice_by_atom()[:, 2:]

    def has_high_exact_exchange(self) -> bool:
        return has_high_exact_exchange(self.method.functional)

    def build_mol(self, positions: np.ndarray, charge: int = 0) -> gto.Mole:
        """Build the `Mole` at `positions`, shape (natm, 3) in bohr, with `charge` and the lowest spin."""
        mol = self._template_mol.set_geom_(np.asarray(positions, dtype=float), inplace=False)
        mol.charge = charge
        mol.spin = int(self.atomic_numbers.sum() - charge) % 2
        return mol

    @abstractmethod
    def _create_mean_field(self, mol: gto.Mole, mirror: MirrorPlane | None) -> Any:
        """Create a Kohn-Sham object, restricted for a closed shell and unrestricted otherwise.

        Parameters
        ----------
        mol : pyscf.gto.Mole
            The molecule, with its geometry, charge and spin.
        mirror : MirrorPlane or None
            A mirror plane of the geometry, which the object may impose on the density.

        Returns
        -------
        pyscf.dft.rks.RKS or pyscf.dft.uks.UKS
            A mean field for `self.method.functional`, before any SCF cycle.
        """

    @abstractmethod
    def _compute_electronic_gradient(self, scf_result: ScfResult) -> np.ndarray:
        """Compute the nuclear gradient of the Kohn-Sham energy, without the dispersion correction.

        Parameters
        ----------
        scf_result : ScfResult
            A converged state.

        Returns
        -------
        ndarray, shape (natm, 3)
            The gradient in Eh/bohr, including nuclear repulsion.
        """

    @abstractmethod
    def _create_tddft_solver(self, mf: Any, tda: bool) -> Any:
        """Create the solver for the singlet excitations of a closed shell.

        Parameters
        ----------
        mf : pyscf.dft.rks.RKS
            An object from `_create_mean_field`, with converged orbitals.
        tda : bool
            Whether to use the Tamm-Dancoff approximation.

        Returns
        -------
        pyscf.tdscf.rhf.TDBase
            A solver whose `kernel` has not been called.
        """

    def _create_mean_field_at(
        self, positions: np.ndarray, charge: int, mirror: MirrorPlane | None, spin: int | None
    ) -> Any:
        mol = self.build_mol(positions, charge)
        if spin is not None:
            mol.spin = spin
        mf = self._create_mean_field(mol, mirror)
        mf.chkfile = None
        return mf

    def _prepare_scf(
        self, positions: np.ndarray, charge: int, guess: ScfResult | None, mirror: MirrorPlane | None
    ) -> tuple[Any, scf.Orbitals | None]:
        mf = self._create_mean_field_at(positions, charge, mirror, guess.spin if guess else None)
        if guess is None:
            return mf, None
        if guess.charge != charge:
            raise ValueError(
                f"guess.charge is {guess.charge}, but charge is {charge}; use ScfResult.make_ion_guess"
            )
        mo_coeff = guess.mo_coeff
        if not np.array_equal(positions, guess.positions):
            mo_coeff = project_orbitals(guess, mf.mol)
        return mf, (_squeeze_spin_axis(mo_coeff), _squeeze_spin_axis(guess.mo_occ))

    def _restore_mean_field(self, scf_result: ScfResult, mirror: MirrorPlane | None) -> Any:
        mf = self._create_mean_field_at(scf_result.positions, scf_result.charge, mirror, scf_result.spin)
        mf.mo_coeff = _squeeze_spin_axis(scf_result.mo_coeff)
        mf.mo_occ = _squeeze_spin_axis(scf_result.mo_occ)
        mf.mo_energy = _squeeze_spin_axis(scf_result.mo_energy)
        mf.e_tot = scf_result.energy
        mf.converged = True
        return mf

    def _build_scf_result(
        self, mf: Any, mirror: MirrorPlane | None, scf_iterate: scf.ScfIterate, repairs: tuple[str, ...]
    ) -> ScfResult:
        mol = mf.mol
        positions = mol.atom_coords()
        # Canonicalise with the Fock matrix of this density, without DIIS extrapolation or level shift.
        mo_energy, mo_coeff = mf.canonicalize(*scf_iterate.orbitals, scf_iterate.fock)
        mo_occ = np.atleast_2d(scf_iterate.orbitals[1])
        mo_energy = np.reshape(mo_energy, mo_occ.shape)
        mo_coeff = np.reshape(mo_coeff, (len(mo_occ), mol.nao, -1))
        sort_indices = np.lexsort((mo_energy, -mo_occ))
        occupied_coeffs = [
            spin_coeff[:, spin_occ > 0] for spin_coeff, spin_occ in zip(mo_coeff, mo_occ, strict=True)
        ]
        dispersion_energy, _ = compute_dispersion(self.method, self.atomic_numbers, positions, mol.charge)
        return ScfResult(
            positions=positions,
            charge=mol.charge,
            mirror=mirror,
            energy=scf_iterate.energy + dispersion_energy,
            s_squared=float(spin_square(occupied_coeffs, mf.get_ovlp())[0]) if mol.spin else 0.0,
            residual=scf_iterate.residual,
            repairs=repairs,
            mo_coeff=np.take_along_axis(mo_coeff, sort_indices[:, None], axis=2),
            mo_occ=np.take_along_axis(mo_occ, sort_indices, axis=1),
            mo_energy=np.take_along_axis(mo_energy, sort_indices, axis=1),
        )


def _squeeze_spin_axis(spin_array: np.ndarray) -> np.ndarray:
    return spin_array[0] if len(spin_array) == 1 else spin_array
