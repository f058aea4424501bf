"""Energy and gradient are invariant under rotation, translation and permutation of the atoms."""

import numpy as np
import pytest
from ase import Atoms
from ase.data import chemical_symbols
from dft import build_oriented_molecule, compute_test_record
from hypothesis import given, settings
from hypothesis import strategies as st
from pyscf import gto
from scipy.spatial.transform import Rotation

from qcflow.calculator import DftCalculator
from qcflow.engines.method import build_template_mol
from qcflow.engines.registry import make_engine
from qcflow.engines.tuned.cpu.basis import pack_basis
from qcflow.engines.tuned.cpu.numint import AtomicGrids
from qcflow.engines.tuned.grid_levels import COARSE_GRID, FINE_GRID, MEDIUM_GRID
from qcflow.recipe import Recipe
from qcflow.resources import Resources
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

CAESIUM_ATOMIC_NUMBER = 55  # the last element of the default basis


def compute_energy_and_gradient(atomic_numbers, positions, charge):
    engine = make_engine(atomic_numbers, Recipe(), Resources())
    scf_result = engine.run_scf(positions, charge)
    return scf_result.energy * HARTREE_EV, engine.compute_gradient(scf_result)


def compute_energy_range_ev(smiles, seeds):
    atomic_numbers, positions, _ = build_oriented_molecule(smiles)
    engine = make_engine(atomic_numbers, Recipe(), Resources())
    rotations = (Rotation.random(random_state=seed).as_matrix() for seed in seeds)
    return np.ptp([engine.run_scf(positions @ rotation).energy for rotation in rotations]) * HARTREE_EV


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    case=st.sampled_from([("C=O", 0), ("C=O", 1), ("[TeH2]", 0), ("CI", 0), ("[SeH2]", 1)]),
    seed=st.integers(0, 2**16),
)
def test_energy_and_gradient_are_invariant_under_rigid_motion_and_permutation(case, seed):
    smiles, charge = case
    generator = np.random.default_rng(seed)
    atomic_numbers, positions, _ = build_oriented_molecule(smiles)
    positions = positions + generator.normal(scale=0.03, size=positions.shape)
    permutation = generator.permutation(len(atomic_numbers))
    rotation = Rotation.random(random_state=seed).as_matrix()
    transformed_positions = positions[permutation] @ rotation + generator.uniform(-50, 50, 3)

    expected_energy, expected_gradient = compute_energy_and_gradient(atomic_numbers, positions, charge)
    energy, gradient = compute_energy_and_gradient(atomic_numbers[permutation], transformed_positions, charge)
    assert energy == pytest.approx(expected_energy, abs=1e-3)
    assert gradient == pytest.approx(expected_gradient[permutation] @ rotation, abs=2e-4)


@pytest.mark.parametrize("grid_level", [FINE_GRID, MEDIUM_GRID, COARSE_GRID])
def test_default_basis_aos_are_negligible_at_cutoff_radius(grid_level):
    for atomic_number in range(1, CAESIUM_ATOMIC_NUMBER + 1):
        mol = build_template_mol(np.array([atomic_number]), "3-21g*")
        shells = pack_basis(mol)
        for group, radius in enumerate(AtomicGrids(mol, shells, grid_level).cutoff_radii):
            ao_indices = shells.ao_index[slice(*shells.first_function[group : group + 2])]
            ao_values = gto.eval_gto(mol, "GTOval_sph", np.array([[0, 0, radius]]))[0, ao_indices]
            assert np.abs(ao_values).max() < 3 * grid_level.ao_cutoff, chemical_symbols[atomic_number]


def test_tellurophene_energy_is_rotation_invariant():
    assert compute_energy_range_ev("c1cc[te]c1", seeds=[0, 3]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "smiles",
    ["c1cc[se]c1", "Brc1cccs1", "C1=C[GeH2]C=C1", "C1=C[SnH2]C=C1", "c1cc[te]c1", "Ic1cccs1", "C=C[Zn]C=C"],
)
def test_heavy_element_energy_is_rotation_invariant(smiles):
    assert compute_energy_range_ev(smiles, seeds=range(7)) < 2e-3


@pytest.mark.slow
def test_stannole_anion_converges_within_10_steps(tmp_path):
    record, columns = compute_test_record(
        "C1=C[SnH2]C=C1", tmp_path, carriers=["electron"], relaxation={"curvature": "none"}
    )
    assert (columns["lambda_e_neutral_ev"], columns["lambda_e_ion_ev"]) == pytest.approx(
        (0.297, 0.318), abs=0.002
    )
    assert record.ions["electron"].steps <= 10


@pytest.mark.parametrize(
    ("smiles", "basis", "expected"),
    [("CC#C", "6-31+g*", "pyscf"), ("C#CC#CC#CC#C", "6-31g*", "pyscf"), ("O", "6-31+g*", "tuned")],
)
def test_basis_falls_back_to_pyscf_only_if_ill_conditioned(smiles, basis, expected):
    atomic_numbers, positions, _ = build_oriented_molecule(smiles)
    recipe = Recipe(method={"basis": basis})
    assert make_engine(atomic_numbers, recipe, Resources(), positions).name == expected
    assert (
        DftCalculator(recipe)._get_engine(Atoms(atomic_numbers, positions * BOHR_ANGSTROM)).name == expected
    )


@pytest.mark.slow
def test_diffuse_basis_converges(tmp_path):
    _, columns = compute_test_record(
        "CC#C", tmp_path, carriers=["electron"], relaxation={"curvature": "none"}, method={"basis": "6-31+g*"}
    )
    assert columns["lambda_e_ev"] == pytest.approx(0.012, abs=0.002)
