import pytest
from ase import Atoms
from ase.build import molecule
from ase.optimize import BFGS

from qcflow.calculator import DftCalculator
from qcflow.errors import InputError
from qcflow.recipe import Recipe


def test_ase_bfgs_optimises_water():
    water = molecule("H2O", calculator=DftCalculator())
    assert BFGS(water, logfile=None).run(fmax=0.005, steps=20)
    assert water.get_distance(0, 1) == pytest.approx(0.997, abs=0.002)
    assert water.get_dipole_moment() @ (water.positions[1] - water.positions[0]) > 0


def test_tuned_and_pyscf_engines_agree_on_ion_forces():
    forces = [
        molecule("H2O", calculator=DftCalculator(Recipe(method={"engine": engine}), charge=1)).get_forces()
        for engine in ("tuned", "pyscf")
    ]
    assert abs(forces[0]).max() > 1
    assert forces[0] == pytest.approx(forces[1], abs=0.02)


def test_calculator_is_reusable_across_molecules():
    calculator = DftCalculator()
    energies = [molecule(name, calculator=calculator).get_potential_energy() for name in ("H2", "HF", "H2")]
    assert energies[0] == pytest.approx(energies[2], abs=1e-4)
    assert energies[1] < energies[0] - 1000


@pytest.mark.parametrize(("atoms", "message"), [(Atoms("H2", pbc=True), "periodic"), (Atoms("Au"), "has Au")])
def test_unsupported_atoms_raise_input_error(atoms, message):
    with pytest.raises(InputError, match=message):
        DftCalculator().get_potential_energy(atoms)
