"""An ASE calculator backed by qcflow's engines."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from threadpoolctl import threadpool_limits

from qcflow.engines.base import Engine
from qcflow.engines.method import check_method, find_element_problem
from qcflow.engines.registry import check_engine, make_engine
from qcflow.engines.scf_result import ScfResult
from qcflow.errors import InputError
from qcflow.recipe import DEFAULT_RECIPE, Recipe, load_recipe
from qcflow.relax.states import find_lowest_state
from qcflow.resources import Resources
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

# After a larger displacement, the previous orbitals may converge to an excited state.
_MAX_GUESS_DISPLACEMENT_BOHR = 0.6


class DftCalculator(Calculator):
    """An ASE calculator at a recipe's level of theory, in the state of lowest spin.

    It provides the energy in eV, forces of shape (natm, 3) in eV/Å, and the dipole of shape (3,) in e·Å. A
    singly charged ion of a closed shell starts in its lowest electronic state, and follows that state while
    no coordinate changes by 0.6 bohr or more between calls.

    Parameters
    ----------
    recipe : Recipe, str or Path
        A recipe, the name of a built-in recipe, or the path of a TOML file.
    charge : int
        Total charge, in elementary charges.
    resources : Resources, optional
        The threads, memory and device that the engine may use. Defaults to `Resources()`.

    Raises
    ------
    InputError
        If the recipe, or its engine, functional, dispersion correction or basis set, is invalid.
    """

    implemented_properties = ("energy", "forces", "dipole")

    def __init__(
        self,
        recipe: Recipe | str | Path = DEFAULT_RECIPE,
        charge: int = 0,
        resources: Resources | None = None,
    ) -> None:
        super().__init__()
        self._recipe = load_recipe(recipe)
        self._charge = charge
        self._resources = resources or Resources()
        check_engine(self._recipe.method)
        check_method(self._recipe.method)
        self._engine: Engine | None = None
        self._scf_result: ScfResult | None = None

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Compute the energy and dipole, and the forces if requested, and store them in `self.results`.

        Parameters
        ----------
        atoms : ase.Atoms, optional
            A non-periodic molecule, with positions in Å. Defaults to the atoms of the previous call.
        properties : sequence of str
            The requested results, from "energy", "forces" and "dipole".
        system_changes : sequence of str
            ASE's list of the attributes that changed since the previous call.

        Raises
        ------
        InputError
            If `atoms` is periodic, or has an element that the method does not support.
        CalculationError
            With the cause "scf", if the SCF does not converge.
        """
        super().calculate(atoms, properties, system_changes)
        engine = self._get_engine(self.atoms)
        positions = self.atoms.positions / BOHR_ANGSTROM
        with threadpool_limits(self._resources.threads):
            if self._scf_result is None or not np.array_equal(positions, self._scf_result.positions):
                self._scf_result = engine.run_scf(
                    positions, self._charge, guess=self._get_initial_guess(engine, positions)
                )
            self.results["energy"] = self._scf_result.energy * HARTREE_EV
            self.results["dipole"] = engine.compute_dipole(self._scf_result) * BOHR_ANGSTROM
            if "forces" in properties:
                self.results["forces"] = (
                    -engine.compute_gradient(self._scf_result) * HARTREE_EV / BOHR_ANGSTROM
                )

    def _get_engine(self, atoms: Atoms) -> Engine:
        if atoms.pbc.any():
            raise InputError(
                f"atoms.pbc is {atoms.pbc.tolist()}, but qcflow does not support periodic systems"
            )
        if self._engine is None or not np.array_equal(self._engine.atomic_numbers, atoms.numbers):
            if problem := find_element_problem(atoms.get_chemical_symbols(), self._recipe.method):
                raise InputError(f"the molecule {problem}")
            positions = atoms.positions / BOHR_ANGSTROM
            self._engine = make_engine(atoms.numbers.copy(), self._recipe, self._resources, positions)
            self._scf_result = None
        return self._engine

    def _get_initial_guess(self, engine: Engine, positions: np.ndarray) -> ScfResult | None:
        if (
            self._scf_result
            and np.abs(positions - self._scf_result.positions).max() < _MAX_GUESS_DISPLACEMENT_BOHR
        ):
            return self._scf_result
        if abs(self._charge) == 1 and engine.atomic_numbers.sum() % 2 == 0:
            return find_lowest_state(engine, engine.run_scf(positions), self._charge)
        return None
