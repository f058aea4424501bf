import numpy as np
import pytest

from qcflow.geometry.connectivity import perceive_bonds
from qcflow.geometry.symmetry import compute_distance_matrix
from qcflow.molecules import embed
from qcflow.molecules.bonds import get_atomic_numbers, parse_smiles_with_hydrogens
from qcflow.molecules.coordination import enumerate_trans_pairs, find_coordination_centres, infer_dative_bonds
from qcflow.molecules.embed import embed_molecule, needs_extended_search
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.restraints import build_coordination_restraints

LIQ = "[Li]Oc1cccc2cccnc12"
ALQ3 = "[Al](Oc1cccc2cccnc12)(Oc1cccc2cccnc12)Oc1cccc2cccnc12"
METAL_PORPHINE = "C1=CC2=CC3=CC=C4C=C5C=CC(=N5)C=C5C=CC(=CC1=N2)N5{}N34"
ZINC_PHTHALOCYANINE = "c1ccc2c(c1)C1=NC2=Nc2c3ccccc3c3n2[Zn]n2c(c4ccccc4c2=NC2=NC(=N3)c3ccccc32)=N1"


@pytest.mark.parametrize(
    ("smiles", "expected_donors"),
    [
        (LIQ, "N"),
        (ALQ3, "NNN"),
        (ZINC_PHTHALOCYANINE, "NN"),
        (METAL_PORPHINE.format("[Si](Cl)(Cl)"), "NN"),
        ("CC(=O)C=C(C)O[Pt]c1ccccc1-c1ccccn1", "NO"),
        ("[Li]Oc1c(C=O)cccc1C=O", "O"),
        ("[Li]Oc1cccc2ncccc12", ""),
        ("C[Zn]c1ccncc1", ""),
        ("FB(F)O/C=C/C=O", ""),
        ("C[Sn](C)(C)c1ccccc1-c1ccccn1", ""),
        ("CO[Si](C)(C)Oc1cccc2cccnc12", ""),
    ],
)
def test_dative_bond_is_inferred_if_chelate_ring_can_close(smiles, expected_donors):
    mol = parse_smiles_with_hydrogens(smiles)
    donors = sorted(mol.GetAtomWithIdx(donor).GetSymbol() for donor, _ in infer_dative_bonds(mol))
    assert "".join(donors) == expected_donors


def test_alq3_has_fac_and_mer_isomers():
    mol = parse_smiles_with_hydrogens(ALQ3)
    ((centre, ligands),) = find_coordination_centres(mol).items()
    isomers = [
        sorted("".join(sorted(mol.GetAtomWithIdx(atom).GetSymbol() for atom in pair)) for pair in pairs)
        for pairs in enumerate_trans_pairs(mol, centre, ligands)
    ]
    assert sorted(isomers) == [["NN", "NO", "OO"], ["NO", "NO", "NO"]]


@pytest.mark.parametrize(
    ("smiles", "atomic_number", "coordination_number"),
    [(ALQ3, 13, 6), (METAL_PORPHINE.format("[Zn]"), 30, 4), (METAL_PORPHINE.format("[Si](Cl)(Cl)"), 14, 6)],
)
def test_restrained_etkdg_gives_full_coordination_number(smiles, atomic_number, coordination_number):
    mol = parse_smiles_with_hydrogens(canonicalize_smiles(smiles))
    atomic_numbers = get_atomic_numbers(mol)
    restraints = next(build_coordination_restraints(mol))
    (conformer,) = embed._run_etkdg(restraints.mol, 1, 1, restraints.bounds).GetConformers()
    assert (
        perceive_bonds(atomic_numbers, conformer.GetPositions())[atomic_numbers == atomic_number].sum()
        == coordination_number
    )


def test_chelate_is_embedded_with_inferred_dative_bond():
    atoms = embed_molecule(LIQ)
    distances = compute_distance_matrix(atoms.positions)[np.ix_(atoms.numbers == 3, atoms.numbers == 7)]
    assert distances.item() < 2.1


@pytest.mark.parametrize(
    ("smiles", "expected"),
    [
        (LIQ, True),
        ("c1ccccccccccccccccc1", True),
        ("CC1CCCCC1", True),
        ("C1COc2cscc2O1", False),
        ("C[Sn](C)(C)c1cccs1", False),
        ("F[B-]1(F)n2cccc2C=C2C=CC=[N+]21", False),
    ],
)
def test_only_macrocycles_chairs_and_complexes_need_extended_search(smiles, expected):
    assert needs_extended_search(parse_smiles_with_hydrogens(smiles)) is expected
