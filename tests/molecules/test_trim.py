import pytest

from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.trim import trim_side_chains


@pytest.mark.parametrize(
    ("smiles", "expected"),
    [
        ("CCCCCCc1cccs1", "Cc1cccs1"),
        ("CCCCC(CC)Cn1c2ccccc2c2ccccc21", "Cn1c2ccccc2c2ccccc21"),
        ("CCCCCCC1(CCCCCC)c2ccccc2-c2ccccc21", "CC1(C)c2ccccc2-c2ccccc21"),
        ("CCCC[C@H](CC)COc1ccccc1", "COc1ccccc1"),
        ("CCCC[C@@H](CC)N1C(=O)C=CC1=O", "CN1C(=O)C=CC1=O"),
        ("CC(C)(C)c1ccccc1", "Cc1ccccc1"),
        ("CCCCC(CC)(c1ccccc1)c1cccs1", "CC(C)(c1ccccc1)c1cccs1"),
        ("CCCCC(F)(F)c1ccccc1", "CC(F)(F)c1ccccc1"),
        ("c1ccccc1CC(CCC)Cc1cccs1", "c1ccccc1CC(C)Cc1cccs1"),
        ("CCCC/C=C/c1ccccc1", "C/C=C/c1ccccc1"),
        ("CCCC[C@]1(F)C=CC=N1", "C[C@]1(F)C=CC=N1"),
    ],
)
def test_pendant_alkyl_groups_become_methyl(smiles, expected):
    assert trim_side_chains(canonicalize_smiles(smiles)) == canonicalize_smiles(expected)


@pytest.mark.parametrize(
    "smiles", ["c1ccccc1CCCc1ccccc1", "FC(F)(F)C(F)(F)c1ccccc1", "c1ccccc1C1CCCCC1", "Cc1cccs1", "CCCC"]
)
def test_linkers_rings_and_fluorinated_chains_are_unchanged(smiles):
    assert trim_side_chains(canonicalize_smiles(smiles)) == canonicalize_smiles(smiles)
