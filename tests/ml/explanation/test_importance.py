import pytest
from rdkit import Chem

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.explanation.substructures import find_common_substructure
from qcflow.ml.features.compute import compute_features

MOLECULE = "CN(C)c1ccc(C#Cc2ccsc2)o1"


def test_default_model_shap_values_sum_to_prediction(model, tmp_path):
    terms = ml.explain(model, tmp_path, molecule=MOLECULE, samples=10, top=5)
    predictions = ml.predict(model, MOLECULE)
    for target, total in terms.groupby("target")["shap"].sum().items():
        assert total == pytest.approx(predictions[f"{target}_pred"][0], abs=1e-6)
    assert {"molecule.csv", "hole_molecule.png"} <= {path.name for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="C1CC: not a valid SMILES"):
        ml.explain(model, molecule="C1CC", samples=5)


@pytest.mark.parametrize(
    "name", ["gbt", "lightgbm", "xgboost", pytest.param("svm-rbf", marks=pytest.mark.slow)]
)
def test_standard_model_shap_values_sum_to_prediction(table, name):
    params = {} if name == "svm-rbf" else {"n_estimators": 10}
    model = ml.train(
        table, "hole", model=name, features="1.1", params=params, search=ml.Search(0), quiet=True
    )
    terms = ml.explain(model, molecule=MOLECULE, samples=20)
    assert len(terms) > 3
    assert terms["shap"].sum() == pytest.approx(ml.predict(model, MOLECULE)["hole_pred"][0], abs=1e-5)


def test_ranking_identifies_and_draws_label_substructure(table, tmp_path):
    table["has/nitrile"] = table["smiles"].str.contains("N#C|C#N").astype(float)
    options = {"features": "morgan", "params": {"n_estimators": 40, "min_child_samples": 3}, "quiet": True}
    model = ml.train(table, "has/nitrile", model="lightgbm", search=ml.Search(0), **options)
    top_feature = ml.explain(model, tmp_path, top=5).iloc[0]
    assert top_feature["direction"] > 0.9
    # The top bit describes the nitrile nitrogen or an adjacent carbon.
    assert "N" in top_feature["substructure"] or "[C]" in top_feature["substructure"]
    plots = {path.name for path in tmp_path.glob("*.png")}
    assert plots == {f"has_nitrile_{plot}.png" for plot in ("ranking", "beeswarm", "substructures")}


@pytest.mark.parametrize("block", ["morgan", "daylight", "maccs"])
def test_every_set_bit_maps_to_substructure(block):
    smiles = Chem.CanonSmiles(MOLECULE)
    bits = compute_features([smiles], [block]).blocks[block].indices
    substructures = [find_common_substructure(f"{block}:{bit}", [smiles]) for bit in bits[-40:]]
    assert all(substructure.pattern for substructure in substructures)
    assert sum(bool(substructure.atom_indices) for substructure in substructures) >= len(substructures) - 1
