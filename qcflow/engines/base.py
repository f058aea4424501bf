"""The abstract interface of an engine. It does not depend on PySCF. Atomic units throughout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from qcflow.engines.scf_result import ScfResult
from qcflow.geometry.symmetry import MirrorPlane, symmetrize_vectors
from qcflow.recipe import Limits, Method, Spectrum
from qcflow.record import Excitations
from qcflow.resources import Resources

# Threshold on the norm of the orbital gradient. The resulting force error is about 2e-5 Eh/bohr.
TIGHT_SCF_TOLERANCE = 1e-4
_REFERENCE_ATOM_COUNT = 16


def compute_size_factor(atom_count: int) -> float:
    """Return the factor, at least 1, that scales an energy threshold given per 16 atoms to a molecule."""
    return max(atom_count / _REFERENCE_ATOM_COUNT, 1)


class Engine(ABC):
    """One molecule at one level of theory, at any geometry and charge.

    In array shapes, `nspin` is 1 for a closed shell and 2 otherwise.

    Parameters
    ----------
    atomic_numbers : ndarray of int, shape (natm,)
        The atomic number of each atom.
    method : Method
        The level of theory, with the functional as PySCF's code.
    resources : Resources
        The threads, memory and device that the engine may use.
    limits : Limits
        `limits.scf_cycles` bounds the cycles of an SCF, and of each of its fallbacks.

    Attributes
    ----------
    name : str
        Stored in the provenance of every record that the engine computes.
    device : {"cpu", "gpu"}
        The device on which the engine computes.
    gradient_count : int
        The number of nuclear gradients evaluated so far.
    """

    name: ClassVar[str]
    device: ClassVar[str] = "cpu"

    def __init__(
        self, atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
    ) -> None:
        self.atomic_numbers = np.asarray(atomic_numbers)
        self.method = method
        self.resources = resources
        self.limits = limits
        self.gradient_count = 0

    @abstractmethod
    def run_scf(
        self,
        positions: np.ndarray,
        charge: int = 0,
        *,
        guess: ScfResult | None = None,
        mirror: MirrorPlane | None = None,
        tolerance: float = TIGHT_SCF_TOLERANCE,
    ) -> ScfResult:
        """Converge the SCF.

        Parameters
        ----------
        positions : ndarray, shape (natm, 3)
            Nuclear coordinates, in bohr.
        charge : int
            Total charge, in elementary charges.
        guess : ScfResult, optional
            Initial orbitals of the same charge, at any geometry. They also set the spin, which is
            otherwise the lowest possible.
        mirror : MirrorPlane, optional
            A mirror plane of `positions`, which the engine may impose on the density.
        tolerance : float
            Threshold on `ScfResult.residual`, in Eh.

        Returns
        -------
        ScfResult
            The converged state. Its energy includes any dispersion correction.

        Raises
        ------
        CalculationError
            With the cause "scf", if the SCF does not converge.
        """

    @abstractmethod
    def run_mom_scf(self, guess: ScfResult, tolerance: float, max_cycles: int) -> ScfResult:
        """Iterate an open-shell SCF whose occupations follow `guess` by maximum overlap (MOM).

        Parameters
        ----------
        guess : ScfResult
            The geometry, charge, mirror plane and initial orbitals.
        tolerance : float
            Threshold on `ScfResult.residual`, in Eh.
        max_cycles : int
            Maximum number of SCF cycles.

        Returns
        -------
        ScfResult
            The last iterate, which is converged only if its `residual` is below `tolerance`.
        """

    @abstractmethod
    def find_instability(self, scf_result: ScfResult) -> ScfResult | None:
        """Analyse the internal stability of an open-shell state.

        Parameters
        ----------
        scf_result : ScfResult
            A converged open-shell state.

        Returns
        -------
        ScfResult or None
            A guess of lower energy along an unstable orbital rotation; None if the state is stable.
        """

    @abstractmethod
    def drop_broken_mirror(self, guess: ScfResult) -> ScfResult:
        """Check that the density of a guess has the mirror plane of its geometry.

        Parameters
        ----------
        guess : ScfResult
            Orbitals that need not be converged.

        Returns
        -------
        ScfResult
            `guess`, with `mirror` set to None if the density breaks that symmetry.
        """

    def compute_gradient(self, scf_result: ScfResult) -> np.ndarray:
        """Compute the nuclear gradient, and count the evaluation.

        Parameters
        ----------
        scf_result : ScfResult
            A converged state.

        Returns
        -------
        ndarray, shape (natm, 3)
            The gradient in Eh/bohr, symmetrised if the state has a mirror plane.
        """
        self.gradient_count += 1
        return symmetrize_vectors(self.compute_raw_gradient(scf_result), scf_result.mirror)

    @abstractmethod
    def compute_raw_gradient(self, scf_result: ScfResult) -> np.ndarray:
        """Compute the derivative of `scf_result.energy` with respect to the nuclear coordinates.

        Parameters
        ----------
        scf_result : ScfResult
            A converged state.

        Returns
        -------
        ndarray, shape (natm, 3)
            The gradient in Eh/bohr, before symmetrisation.
        """

    @contextmanager
    def use_coarse_numerics(self) -> Iterator[bool]:
        """Allow cheaper numerical settings that preserve curvatures, within the context.

        Yields
        ------
        bool
            Whether energies and gradients in the context are offset from those outside it.
        """
        yield False

    @abstractmethod
    def compute_excitations(self, scf_result: ScfResult, spectrum: Spectrum) -> Excitations:
        """Compute the singlet excitations of a closed shell.

        Parameters
        ----------
        scf_result : ScfResult
            A converged closed-shell state.
        spectrum : Spectrum
            The cut-off in eV, and whether to use the Tamm-Dancoff approximation.

        Returns
        -------
        Excitations
            Ascending energies in eV and their oscillator strengths, at least up to and including the first
            state above the cut-off, if there is one.

        Raises
        ------
        CalculationError
            With the cause "spectrum", if the states cannot be computed.
        """

    @abstractmethod
    def compute_dipole(self, scf_result: ScfResult) -> np.ndarray:
        """Compute the dipole moment.

        Parameters
        ----------
        scf_result : ScfResult
            A converged state.

        Returns
        -------
        ndarray, shape (3,)
            The dipole moment about the origin, in e·bohr.
        """

    @abstractmethod
    def compute_lowdin_orbitals(self, scf_result: ScfResult) -> np.ndarray:
        """Transform the orbitals to Löwdin-orthogonalised AOs, which are comparable between geometries.

        Parameters
        ----------
        scf_result : ScfResult
            A state or a guess.

        Returns
        -------
        ndarray, shape (nspin, nao, nmo)
            Orthonormal orbital coefficients.
        """

    @abstractmethod
    def get_ao_ranges(self) -> np.ndarray:
        """Return the range of AO indices on each atom.

        Returns
        -------
        ndarray of int, shape (natm, 2)
            Start and stop indices. The ranges are contiguous, non-empty and in the order of the atoms.
        """

    @abstractmethod
    def has_high_exact_exchange(self) -> bool:
        """Return whether exact exchange can localise a charge on one of two equivalent π systems.

        Returns
        -------
        bool
            If True, every ion gets a stability analysis.
        """

    def compute_atom_weights(self, scf_result: ScfResult, orbital_index: int) -> np.ndarray:
        """Compute the Löwdin population of one orbital on each atom.

        Parameters
        ----------
        scf_result : ScfResult
            A converged state.
        orbital_index : int
            Index of an orbital of the first spin.

        Returns
        -------
        ndarray, shape (natm,)
            Populations, which sum to 1.
        """
        ao_populations = self.compute_lowdin_orbitals(scf_result)[0, :, orbital_index] ** 2
        return np.add.reduceat(ao_populations, self.get_ao_ranges()[:, 0])
