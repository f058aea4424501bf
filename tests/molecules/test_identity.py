import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem

from qcflow.errors import RejectedMoleculeError
from qcflow.molecules.identity import MAX_ATOMS, canonicalize_smiles, count_atoms, standardize_molecule

EQUIVALENT_SMILES = [
    ["c1ccsc1", "C1=CSC=C1", " s1cccc1 ", "[H]c1sccc1[H]", "[cH:1]1[cH:2]scc1", "[2H]c1scc[13cH]1"],
    ["C[N+](=O)[O-]", "CN(=O)=O"],
    ["[O-][n+]1ccccc1", "O=N1=CC=CC=C1", "O=n1ccccc1"],
    ["CS(C)=O", "C[S+](C)[O-]"],
    ["C[S@](=O)CC", "C[S@+]([O-])CC"],
    ["CS(C)(=O)=O", "C[S+2](C)([O-])[O-]"],
    ["O=S1C=CC=C1", "[O-][s+]1cccc1"],
    ["CP(C)(C)=O", "C[P+](C)(C)[O-]"],
    ["CN=[N+]=[N-]", "C[N-][N+]#N", "CN=N#N"],
    ["CCO", "C[C@H]([2H])O", "CCO |(0,0,;1,0,;2,1,)|", "CCO |$a;b;c$|"],
    ["CC(C)O", "[CH3:1][C@H]([CH3:2])O"],
    ["C[C@H](N)O", "C[C@H](N)O |&1:1|", "C[C@H](N)O |a:1|"],
    ["C[C@H]1CC[C@@H](C)CC1", "[CH3:5][C@H]1CC[C@@H](C)CC1"],
    ["C/C=C/C(=O)[C@@H](C)[NH2+]CC([O-])=O"],
    ["c1cc2cc3ccc(cc4ccc(cc5ccc(cc1n2)[nH]5)n4)[nH]3"],
]
hypothesis_settings = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.mark.parametrize(
    "equivalent_smiles", EQUIVALENT_SMILES, ids=lambda equivalent_smiles: equivalent_smiles[0]
)
def test_equivalent_smiles_share_canonical_form(equivalent_smiles):
    (canonical_smiles,) = {canonicalize_smiles(smiles) for smiles in equivalent_smiles}
    assert canonicalize_smiles(canonical_smiles) == canonical_smiles
    assert len({Chem.MolToMolBlock(standardize_molecule(smiles)) for smiles in equivalent_smiles}) == 1


def test_isomers_remain_distinct():
    isomers = ["O=c1cccc[nH]1", "Oc1ccccn1", "C/C=C/C", "C/C=C\\C", "CC=CC", "C[C@H](N)O", "C[C@@H](N)O"]
    assert len(set(map(canonicalize_smiles, isomers))) == len(isomers)


@pytest.mark.parametrize(
    ("smiles", "expected_reason"),
    [
        ("", "blank"),
        ("C(C", "parentheses"),
        ("c1ccsc", "unclosed ring"),
        ("c1cccc1", "kekulize"),
        ("C(C)(C)(C)(C)C", "valence"),
        ("CC O", "space"),
        ("CC\nO", "space"),
        ("CC |$a;b$| O", "space"),
        ("CCО", "character"),
        ("C[n+]1ccccc1.[Cl-]", "salt or mixture"),
        ("[H+].CC", "salt or mixture"),
        ("CC(=O)[O-]", "net charge of -1"),
        ("[CH2]c1ccccc1", "radical"),
        ("C[C]C", "radical"),
        ("CC |^1:0|", "radical"),
        ("*c1ccc(*)s1", "wildcard"),
        ("C~C", "wildcard"),
        ("CCCC |Sg:n:1,2::ht|", "polymer"),
        ("C[C@H](O)[C@H](N)F |&1:1,&2:3|", "diastereomers"),
        pytest.param("C" * (MAX_ATOMS // 2), "too large", id="with hydrogens"),
        pytest.param("C1CC1" * 1000, "too large", id="many rings"),
        pytest.param("C" * 10**6, "too large", id="million characters"),
    ],
)
def test_rejection_gives_reason_without_stderr_output(smiles, expected_reason, capfd):
    with pytest.raises(RejectedMoleculeError, match=expected_reason):
        standardize_molecule(smiles)
    assert capfd.readouterr().err == ""


def test_atom_limit_includes_hydrogens():
    carbon_count = (MAX_ATOMS - 2) // 3
    assert 300 <= count_atoms(standardize_molecule("C" * carbon_count)) == 3 * carbon_count + 2
    with pytest.raises(RejectedMoleculeError, match=str(MAX_ATOMS)):
        standardize_molecule("C" * (carbon_count + 1))


@hypothesis_settings
@given(st.sampled_from(EQUIVALENT_SMILES), st.integers(1, 10**6), st.booleans(), st.booleans())
def test_canonical_smiles_is_independent_of_atom_order(
    equivalent_smiles, seed, is_kekule, has_explicit_hydrogens
):
    mol = Chem.MolFromSmiles(equivalent_smiles[0])
    mol = Chem.AddHs(mol) if has_explicit_hydrogens else mol
    (random_smiles,) = Chem.MolToRandomSmilesVect(mol, 1, randomSeed=seed, kekuleSmiles=is_kekule)
    assert canonicalize_smiles(random_smiles) == canonicalize_smiles(equivalent_smiles[0])


@hypothesis_settings
@given(st.lists(st.sampled_from([*"CCCNOS()=#1./ ", "[S+]", "[O-]", "[N-]", "[N+]", "[2H]", "[C@H]"])))
def test_random_text_gives_idempotent_smiles_or_rejection_reason(tokens):
    try:
        canonical_smiles = canonicalize_smiles("".join(tokens))
    except RejectedMoleculeError as rejection:
        assert "no cause" not in str(rejection)
    else:
        assert canonicalize_smiles(canonical_smiles) == canonical_smiles
