import numpy as np
import pytest
from dft import create_test_engine
from scipy.spatial.transform import Rotation

from qcflow.engines.guess import project_orbitals


@pytest.mark.parametrize(("basis", "charge"), [("3-21g*", 1), ("cc-pvdz", 0)])
def test_projected_orbitals_follow_rigid_rotation(basis, charge):
    engine, positions, _ = create_test_engine("C=S", method={"basis": basis})
    scf_result = engine.run_scf(positions, charge)
    rotation = Rotation.random(random_state=1)
    points = np.random.default_rng(0).normal(size=(30, 3))
    mol = engine.build_mol(rotation.apply(positions), charge)
    is_occupied = scf_result.mo_occ[0] > 0
    actual = (
        mol.eval_gto("GTOval", rotation.apply(points)) @ project_orbitals(scf_result, mol)[0][:, is_occupied]
    )
    expected = engine.build_mol(positions).eval_gto("GTOval", points) @ scf_result.mo_coeff[0][:, is_occupied]
    assert actual == pytest.approx(expected, abs=2e-3)


def test_stretching_linear_molecule_does_not_rotate_orbitals_about_axis():
    engine, positions, _ = create_test_engine("C#C")
    neutral = engine.run_scf(positions)
    # One of two degenerate orbitals is singly occupied.
    ion = neutral.make_ion_guess(1, neutral.homo_index)
    mol = engine.build_mol(1.02 * positions, 1)
    is_occupied = ion.mo_occ[1] > 0
    overlap = mol.intor("int1e_ovlp")
    occupied_coeff = project_orbitals(ion, mol)[1][:, is_occupied]
    assert occupied_coeff.T @ overlap @ occupied_coeff == pytest.approx(np.eye(is_occupied.sum()), abs=1e-10)
    assert np.diag(occupied_coeff.T @ overlap @ ion.mo_coeff[1][:, is_occupied]).min() > 0.95
