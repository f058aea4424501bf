"""The result of an SCF calculation."""

from dataclasses import dataclass, replace

import numpy as np

from qcflow.geometry.symmetry import MirrorPlane

# Energies closer than this are equal: symmetry-equivalent geometries and states differ by numerical noise.
ENERGY_RESOLUTION_EH = 2e-5


@dataclass(frozen=True)
class ScfResult:
    """An electronic state at one geometry: the result of an SCF, or the initial guess for one.

    `nspin` is 1 for a closed shell and 2 otherwise. In a result, occupied orbitals precede virtual ones, and
    each set is in ascending order of energy. A guess inherits `energy`, `s_squared`, `residual`, `repairs`
    and `mo_energy` from the result that it was made from.

    Parameters
    ----------
    positions : ndarray, shape (natm, 3)
        Nuclear coordinates, in bohr.
    charge : int
        Total charge, in elementary charges.
    mirror : MirrorPlane or None
        A mirror plane of both the geometry and the density.
    energy : float
        Total energy in Eh, including any dispersion correction.
    s_squared : float
        The expectation value of S², in ħ².
    residual : float
        The norm of the orbital gradient in Eh, divided by sqrt(natm / 16) if natm exceeds 16.
    repairs : tuple of str
        The SCF fallbacks that were applied, in order, which a record stores as `scf_repairs`.
    mo_coeff : ndarray, shape (nspin, nao, nmo)
        Orbital coefficients.
    mo_occ : ndarray, shape (nspin, nmo)
        Occupations: 2 or 0 for a closed shell, and 1 or 0 otherwise.
    mo_energy : ndarray, shape (nspin, nmo)
        Orbital energies, in Eh.
    """

    positions: np.ndarray
    charge: int
    mirror: MirrorPlane | None
    energy: float
    s_squared: float
    residual: float
    repairs: tuple[str, ...]
    mo_coeff: np.ndarray
    mo_occ: np.ndarray
    mo_energy: np.ndarray

    @property
    def homo_index(self) -> int:
        """The index of the highest occupied orbital of the first spin."""
        return int(np.count_nonzero(self.mo_occ[0])) - 1

    @property
    def spin(self) -> int:
        """The number of unpaired electrons."""
        return round(self.mo_occ[0].sum() - self.mo_occ[-1].sum())

    def make_triplet_guess(self) -> "ScfResult":
        """Make a triplet guess from this closed shell.

        Returns
        -------
        ScfResult
            A guess with the beta electron of the HOMO moved to the alpha LUMO.
        """
        guess = self.make_ion_guess(1, self.homo_index)
        guess.mo_occ[0, self.homo_index + 1] = 1
        return replace(guess, charge=self.charge)

    def make_ion_guess(self, charge: int, orbital_index: int) -> "ScfResult":
        """Make a guess for an ion from this neutral closed shell.

        Parameters
        ----------
        charge : {1, -1}
            1 removes a beta electron, and -1 adds an alpha electron.
        orbital_index : int
            Index of the orbital whose occupation changes.

        Returns
        -------
        ScfResult
            An unrestricted guess with the orbitals of this state.
        """
        mo_occ = np.repeat(self.mo_occ / 2, 2, axis=0)
        mo_occ[int(charge > 0), orbital_index] -= charge
        return replace(self, charge=charge, mo_coeff=np.repeat(self.mo_coeff, 2, axis=0), mo_occ=mo_occ)
