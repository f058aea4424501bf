"""Results are independent of the recipe's carriers, the random seed and rounding."""

import numpy as np
import pytest
from dft import NO_CURVATURE_CHECK, build_oriented_molecule, compute_test_record
from rdkit import Chem

from qcflow.engines.xtb import XtbCalculator
from qcflow.molecules.bonds import parse_smiles_with_hydrogens
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.rotors import find_rotors, flip_rotors, screen_rotors
from qcflow.properties.columns import is_unreliable
from qcflow.relax.model_hessian import orient_modes
from qcflow.units import BOHR_ANGSTROM
from qcflow.workflow import molecule, registry


@pytest.mark.parametrize(
    ("smiles", "expected_count"),
    [("Cc1ccccc1", 0), ("Cc1cccs1", 1), ("Oc1cc(C)cs1", 2), ("COc1cccs1", 0), ("CCO", 0), ("CC=O", 1)],
)
def test_find_rotors_returns_only_rotors_with_two_distinct_orientations(smiles, expected_count):
    assert len(find_rotors(Chem.AddHs(Chem.MolFromSmiles(smiles)))) == expected_count


def test_rotor_screening_rotates_methyl_from_barrier_to_minimum():
    atomic_numbers, minimum_positions, _ = build_oriented_molecule("C=CC")
    mol = parse_smiles_with_hydrogens("C=CC")
    positions, uncertain_rotor_sets = screen_rotors(mol, flip_rotors(minimum_positions, find_rotors(mol)))
    energies = [
        XtbCalculator(atomic_numbers).compute_energy_and_gradient(geometry)[0]
        for geometry in (positions, minimum_positions)
    ]
    assert energies[0] == pytest.approx(energies[1], abs=2e-5)
    assert uncertain_rotor_sets == []


def test_hole_only_recipe_selects_lowest_dft_rotamer(tmp_path):
    # GFN2-xTB favours the other rotamer, whose LUMO is at -1.166 eV.
    _, columns = compute_test_record("Cc1cnccn1", tmp_path, carriers=["hole"], **NO_CURVATURE_CHECK)
    assert columns["lumo_ev"] == pytest.approx(-1.227, abs=0.003)


def test_lower_neutral_from_ion_geometry_is_flagged_without_replacing_neutral(tmp_path, monkeypatch):
    settings = {"carriers": ["hole"], "structure": {"conformers": 1}, **NO_CURVATURE_CHECK}
    syn_atoms = embed_molecule("O=CO")
    anti_atoms = embed_molecule("O=CO")
    anti_atoms.set_dihedral(0, 1, 2, 4, 180)
    monkeypatch.setattr(molecule, "embed_molecule", lambda *_: syn_atoms)
    syn_record, _ = compute_test_record("O=CO", tmp_path / "syn", **settings)
    monkeypatch.setattr(molecule, "embed_molecule", lambda *_: anti_atoms)
    anti_record, anti_columns = compute_test_record("O=CO", tmp_path / "anti", **settings)
    assert anti_columns["flags"] == ""

    monkeypatch.setattr(registry, "optimize_ion", lambda *_: syn_record.ions["hole"])
    record, columns = compute_test_record("O=CO", tmp_path / "crossed", **settings)
    assert record.neutral == anti_record.neutral
    assert "higher_conformer_h" in columns["flags"]
    expected_energy_eh = syn_record.neutral.state.energy_eh
    assert record.ions["hole"].lower_neutral_energy_eh == pytest.approx(expected_energy_eh, abs=1e-5)


@pytest.mark.parametrize("seed", [1, 3])
def test_linear_anion_stays_linear_without_curvature_check(tmp_path, seed):
    _, columns = compute_test_record(
        "S=C=S", tmp_path, carriers=["electron"], structure={"seed": seed}, **NO_CURVATURE_CHECK
    )
    assert columns["lambda_e_ev"] == pytest.approx(0.390, abs=0.002)


def test_perturbed_initial_geometry_does_not_bend_anion_in_mirror_plane(tmp_path, monkeypatch):
    settings = {"carriers": ["electron"], **NO_CURVATURE_CHECK}
    expected = compute_test_record("C=C=O", tmp_path / "exact", **settings)[1]["lambda_e_ev"]
    initial_atoms = embed_molecule("C=C=O")
    initial_atoms.rattle(0.003 * BOHR_ANGSTROM, seed=1)
    monkeypatch.setattr(molecule, "embed_molecule", lambda *_: initial_atoms)
    record, columns = compute_test_record("C=C=O", tmp_path / "perturbed", **settings)
    assert columns["lambda_e_ev"] == pytest.approx(expected, abs=0.002)
    heavy_atom_positions = np.array(record.ions["electron"].positions_angstrom)[:3]
    assert np.abs(np.cross(*np.diff(heavy_atom_positions, axis=0))).max() < 1e-6


@pytest.mark.slow
def test_zinc_porphine_relaxes_along_lower_jahn_teller_mode(tmp_path):
    _, columns = compute_test_record(
        "C1=Cc2cc3ccc4cc5nc(cc6ccc(cc1n2)n6[Zn]n34)C=C5", tmp_path, "lambda-stationary"
    )
    assert columns["status"] == "done"
    assert columns["lambda_h_ev"] == pytest.approx(0.0465, abs=0.002)  # unmodified PySCF with exact integrals
    assert columns["ea_adiabatic_ev"] == pytest.approx(0.894, abs=0.003)  # the other mode ends at 0.875


def test_mode_signs_are_independent_of_eigenvector_and_axis_signs():
    generator = np.random.default_rng(1)
    positions = generator.normal(size=(5, 3))
    modes = generator.normal(size=(15, 9))
    expected = orient_modes(modes, positions)
    assert np.array_equal(orient_modes(modes * generator.choice([-1, 1], 9), positions), expected)
    axis_signs = np.tile([-1, 1, -1], 5)[:, None]
    assert np.array_equal(orient_modes(modes * axis_signs, positions * [-1, 1, -1]), expected * axis_signs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_anion_with_several_minima_reaches_lowest_and_is_flagged(tmp_path, seed):
    _, columns = compute_test_record("Nc1ccsc1", tmp_path, carriers=["electron"], structure={"seed": seed})
    assert columns["lambda_e_ev"] == pytest.approx(1.407, abs=0.005)
    assert "ambiguous_minimum_e" in columns["flags"]
    assert is_unreliable(columns["flags"], "lambda_e_ev")
