import numpy as np
import pytest
from rdkit import Chem
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict, cross_val_score

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.data.families import ACCEPTOR_SMARTS, assign_families, match_fragment_family
from qcflow.ml.model_selection.schemes import ValidationPlan

BT_AND_IC = "N#CC(C#N)=C1c2ccccc2C(=O)C1=Cc1cccc2nsnc12"


def assign_test_families(family_spec, smiles, column_values=None):
    cells = [{"Kind": name} for name in column_values or [""] * len(smiles)]
    return list(assign_families(family_spec, cells, smiles, smiles))


@pytest.mark.parametrize(
    ("smiles", "family"),
    [
        ("CN1C(=O)c2ccc3c4ccc5C(=O)N(C)C(=O)c6ccc(c7ccc(C1=O)c2c37)c4c56", "PDI"),
        ("CN1C(=O)C2=C(c3cccs3)N(C)C(=O)C2=C1c1cccs1", "DPP"),
        ("c1csc(-c2ccc(-c3cccs3)c3nsnc23)c1", "BT"),
        ("CN1C(=O)/C(=C2/C(=O)N(C)c3cc(-c4cccs4)ccc32)c2ccc(-c3cccs3)cc21", "IID-T"),
        ("N#CC(C#N)=C1c2ccccc2C(=O)/C1=C\\c1cccs1", "IC"),
        ("CN1C(=O)c2ccc3C(=O)N(C)C(=O)c4ccc(C1=O)c2c34", ""),  # naphthalene diimide
        (BT_AND_IC, "BT+IC"),
    ],
)
def test_acceptor_smarts_match_expected_family(smiles, family):
    assert match_fragment_family(smiles, ACCEPTOR_SMARTS) == family


@pytest.mark.parametrize(("element", "family"), [("S", "BT"), ("O", "IC")])
def test_largest_lumo_weight_determines_family(element, family):
    # A project lists the atoms in the order of the canonical SMILES, whatever the input spelling.
    atoms = Chem.AddHs(Chem.MolFromSmiles(Chem.CanonSmiles(BT_AND_IC))).GetAtoms()
    weights = " ".join(str(int(atom.GetSymbol() == element)) for atom in atoms)
    assert match_fragment_family(BT_AND_IC, ACCEPTOR_SMARTS, {"lumo_weights": weights}) == family


def test_families_are_assigned_by_column_scaffold_fragment_or_at_random():
    smiles = ["Cc1ccsc1", "c1ccsc1", "Cc1ccoc1", "CCO"]
    assert assign_test_families("kind", smiles, ["PDI", "pdi.", "n/a", "IC"]) == ["PDI", "PDI", "", "IC"]
    assert assign_test_families("scaffold", smiles) == ["c1ccsc1", "c1ccsc1", "c1ccoc1", "acyclic"]
    assert assign_test_families(["S=s", "O=o", "O=[OH]"], smiles) == ["S", "S", "O", "O"]
    assert sorted(assign_test_families("random:2", smiles)) == ["random 1"] * 2 + ["random 2"] * 2


def test_duplicate_molecule_inherits_family():
    assert assign_test_families("Kind", ["CO", "CO", "CN"], ["a", "", ""]) == ["a", "a", ""]


@pytest.mark.parametrize(
    ("family_spec", "message"),
    [
        ("colour", "The columns are: Kind"),
        ("ring=c1cc", "not a valid SMARTS"),
        ("random:9", "2 to 2 random groups"),
        ("acceptors", "no row is in any"),
        (["scaffold", "S=s"], "only fragments can be combined"),
    ],
)
def test_invalid_families_raise_input_error(family_spec, message):
    with pytest.raises(InputError, match=message):
        assign_test_families(family_spec, ["CO", "CN"])


def test_rows_without_family_are_always_in_training_set():
    splits = ml.LeaveOneFamilyOut().split(range(6), groups=["a", None, "b", "a", np.nan, ""])
    assert [(list(train), list(test)) for train, test in splits] == [
        ([1, 2, 4, 5], [0, 3]),
        ([0, 1, 3, 4, 5], [2]),
    ]


def test_schemes_make_expected_inner_test_sets_and_weights():
    names = np.array([*"aaab", ""], object)
    keys = np.array(list("vvxyz"), object)

    def list_inner_test_sets(scheme):
        return [list(rows) for rows in ValidationPlan(ml.Scheme(scheme), names, keys).make_inner_test_sets()]

    assert list_inner_test_sets("logo") == [[0, 1, 2], [3]]
    assert (
        list_inner_test_sets("loo-extrapolation")
        == list_inner_test_sets("loo-interpolation")
        == [[0, 1], [2], [3], [4]]
    )
    assert ValidationPlan(ml.Scheme(balanced=True), names, keys).sample_weights == pytest.approx(
        [1 / 3] * 3 + [1, 1]
    )


def test_family_search_finds_best_alpha_and_supports_nested_cv():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 12))
    groups = np.repeat(list("abc"), 10)
    y = X[:, 0] + rng.normal(size=30)
    cv = ml.LeaveOneFamilyOut()

    def compute_rmse(alpha):
        return np.mean((cross_val_predict(Ridge(alpha), X, y, groups=groups, cv=cv) - y) ** 2) ** 0.5

    search = ml.FamilySearchCV(Ridge(), {"alpha": (1e-3, 1e4)}, trials=40).fit(X, y, groups)
    assert -search.best_score_ == pytest.approx(compute_rmse(search.best_params_["alpha"]))
    assert -search.best_score_ < 1.01 * min(map(compute_rmse, np.logspace(-3, 4, 8)))
    nested_scores = cross_val_score(
        search.set_params(trials=5), X, y, groups=groups, cv=cv, params={"groups": groups}
    )
    assert np.isfinite(nested_scores).sum() == 3
