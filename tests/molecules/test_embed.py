import numpy as np
import pytest
from rdkit import Chem

from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError
from qcflow.molecules import embed
from qcflow.molecules.bonds import describe_structure_change, parse_smiles_with_hydrogens
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.recipe import Structure
from qcflow.units import BOHR_ANGSTROM


def test_equivalent_smiles_give_same_geometry():
    aromatic_atoms = embed_molecule("COc1cccs1")
    kekule_atoms = embed_molecule("S1C=CC=C1OC")
    assert np.array_equal(aromatic_atoms.numbers, kekule_atoms.numbers)
    assert aromatic_atoms.positions == pytest.approx(kekule_atoms.positions, abs=1e-6)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_oligomer_is_all_anti_with_few_conformers(seed):
    atoms = embed_molecule("c1csc(c1)-c1ccc(s1)-c1cccs1", Structure(conformers=2, seed=seed))
    sulfur_distances = atoms[atoms.numbers == 16].get_all_distances()
    assert sulfur_distances[sulfur_distances > 0].min() > 4.2  # syn is 3.3 Å


@pytest.mark.parametrize(
    ("smiles", "atomic_number", "expected_bond_length"),
    [("c1cc[se]c1", 34, 1.88), ("c1cc[te]c1", 52, 2.07), ("CB(C)C=C", 5, 1.55)],
)
def test_elements_without_mmff_parameters_are_embedded(smiles, atomic_number, expected_bond_length):
    atoms = embed_molecule(smiles)
    assert np.sort(atoms.get_all_distances()[atoms.numbers == atomic_number][0])[1] == pytest.approx(
        expected_bond_length, abs=0.06
    )


def test_long_chain_is_embedded():
    chain = "CCCCCCCCCCCCCCCCC"
    mol = parse_smiles_with_hydrogens(f"{chain}C(=O)OCC(OC(=O){chain})COC(=O){chain}")
    (conformer,) = embed._run_etkdg(mol, 1, seed=1).GetConformers()
    assert describe_structure_change(mol, conformer.GetPositions()) is None


def test_impossible_stereochemistry_raises_embedding_error():
    with pytest.raises(CalculationError, match="no 3D structure") as exc_info:
        embed_molecule("C1C[C@H]2CC[C@H]1C2")
    assert exc_info.value.cause == "embedding"


def test_strained_ring_is_embedded():
    smiles = canonicalize_smiles("C1=CC2=CC=C1C2")
    assert (
        describe_structure_change(parse_smiles_with_hydrogens(smiles), embed_molecule(smiles).positions)
        is None
    )


def test_ring_double_bond_stereo_is_preserved():
    mol = parse_smiles_with_hydrogens(canonicalize_smiles("C1C/C=C/CCCCCCCC1"))
    atoms = embed_molecule("C1C/C=C/CCCCCCCC1", Structure(conformers=3))
    assert abs(atoms.get_dihedral(*mol.GetSubstructMatch(Chem.MolFromSmarts("CC=CC"))) - 180) < 30


def test_candidate_of_wrong_isomer_is_rejected(monkeypatch):
    cis_positions = embed_molecule("F/C=C\\F").positions
    monkeypatch.setattr(embed, "_generate_initial_geometries", lambda *arguments: [cis_positions])
    with pytest.raises(CalculationError, match="between E and Z"):
        embed_molecule("F/C=C/F")


@pytest.mark.parametrize(
    ("smiles", "expected_energy_eh"),
    [("c1cc2cc3ccc(cc4ccc(cc5ccc(cc1n2)[nH]5)n4)[nH]3", -61.63232), ("c1ccccccccccccccccc1", -47.54692)],
    ids=["porphine", "[18]annulene"],
)
def test_aromatic_macrocycle_reaches_planar_minimum(smiles, expected_energy_eh):
    atoms = embed_molecule(smiles, Structure(conformers=2))
    energy, _ = XtbCalculator(atoms.numbers).compute_energy_and_gradient(atoms.positions / BOHR_ANGSTROM)
    assert energy == pytest.approx(expected_energy_eh, abs=2e-5)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_saturated_rings_are_equatorial_chairs_with_few_conformers(seed):
    smiles = canonicalize_smiles("C1CCCCC1C#CC1CCCCC1")
    atoms = embed_molecule(smiles, Structure(conformers=4, seed=seed))
    mol = parse_smiles_with_hydrogens(smiles)
    for pattern, expected_deg in (("[R][R][R][R]", 56), ("[CX2][R][R][R]", 178)):
        for path in mol.GetSubstructMatches(Chem.MolFromSmarts(pattern)):
            assert 180 - abs(atoms.get_dihedral(*path) - 180) == pytest.approx(expected_deg, abs=6)
