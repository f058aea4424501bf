"""Saved models still load, predict the same values, and are saved under the same names.

A fixture in `models/` is named after the commit or format version that saved it. Its `expected.csv` has the
predictions at that time. `format_1` and the pair models were trained on synthetic labels.
"""

import json
from pathlib import Path

import pandas
import pytest

from qcflow import ml

MODELS_DIRECTORY = Path(__file__).with_name("models")
MOLECULE_MODEL_NAMES = [
    "format_1",
    "format_2",
    "78f17c8",
    "e747917",
    "e747917-gcn",
    "e747917-knn",
    "e747917-mlp",
    "e747917-rf",
    "e747917-svm-rbf",
    "e747917-xgboost",
]
PAIR_MODEL_NAMES = ["08d2663", "e747917-pair", "format_2-pair"]
OPTIONAL_MODULES = {"e747917-gcn": "torch_geometric", "e747917-xgboost": "xgboost"}

pytestmark = pytest.mark.filterwarnings("ignore:.*was trained with RDKit")


def read_manifest(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def read_expected_predictions(model_name):
    return pandas.read_csv(MODELS_DIRECTORY / model_name / "expected.csv")


def collect_field_names(node):
    """Return the stored field names of each serialized class, by stored class name."""
    field_names = {}
    if isinstance(node, dict):
        if "class" in node:
            field_names[node["class"]] = set(node["fields"])
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            field_names |= collect_field_names(child)
    return field_names


def screen_candidates(model_directory):
    candidates = pandas.read_csv(MODELS_DIRECTORY / "pair_candidates.csv")
    return ml.screen(model_directory, candidates, "D1", keep_known=True, max_lumo=99, min_sum_f=0)


@pytest.mark.parametrize("model_name", MOLECULE_MODEL_NAMES)
def test_molecule_model_keeps_predictions_and_stored_names(model_name, tmp_path):
    """If a feature block has changed the predictions, raise that block's version."""
    if model_name in OPTIONAL_MODULES:
        pytest.importorskip(OPTIONAL_MODULES[model_name])
    fixture_directory = MODELS_DIRECTORY / model_name
    ml.load_model(fixture_directory).save(tmp_path)

    expected = read_expected_predictions(model_name)
    numeric_columns = expected.select_dtypes("number").columns
    # Tight-binding features vary slightly between platforms; the other fixtures do not use them.
    tolerance = 2e-3 if model_name in ("format_1", "78f17c8", "e747917") else 2e-5
    for model_directory in (fixture_directory, tmp_path):
        predicted = ml.predict(model_directory, list(expected["smiles"]))
        pandas.testing.assert_frame_equal(
            predicted[numeric_columns], expected[numeric_columns], atol=tolerance, check_dtype=False
        )

    original_manifest = read_manifest(fixture_directory)
    saved_manifest = read_manifest(tmp_path)
    expected_names = collect_field_names(original_manifest["structure"])
    expected_names["Calibrated"].add("domains")  # absent from format 1
    assert collect_field_names(saved_manifest["structure"]) == expected_names
    assert saved_manifest.keys() == original_manifest.keys()


@pytest.mark.parametrize("model_name", ["78f17c8", "e747917"])
def test_format_1_model_reports_out_of_domain_molecules(model_name, tmp_path):
    smiles = list(read_expected_predictions(model_name)["smiles"])
    ml.load_model(MODELS_DIRECTORY / model_name).save(tmp_path)
    for model_directory in (MODELS_DIRECTORY / model_name, tmp_path):
        pentacene, _, benzothiadiazole = ml.predict(model_directory, smiles)["out_of_domain"]
        assert pentacene.startswith("size: 22 heavy atoms")
        assert benzothiadiazole == ""


@pytest.mark.parametrize("model_name", PAIR_MODEL_NAMES)
def test_pair_model_keeps_predictions(model_name, tmp_path):
    expected = read_expected_predictions(model_name)
    ml.load_pair_model(MODELS_DIRECTORY / model_name).save(tmp_path)
    for model_directory in (MODELS_DIRECTORY / model_name, tmp_path):
        ranking = screen_candidates(model_directory)
        pandas.testing.assert_frame_equal(ranking[expected.columns], expected, atol=1e-4, check_dtype=False)
        out_of_domain = ranking.set_index("smiles")["out_of_domain"]
        assert "acceptor size: 22 heavy atoms" in out_of_domain["c1ccc2cc3cc4cc5ccccc5cc4cc3cc2c1"]


def test_pair_model_keeps_stored_names(tmp_path):
    original_manifest = read_manifest(MODELS_DIRECTORY / "format_2-pair")
    ml.load_pair_model(MODELS_DIRECTORY / "format_2-pair").save(tmp_path)
    saved_manifest = read_manifest(tmp_path)
    assert saved_manifest.keys() == original_manifest.keys()
    assert saved_manifest["devices"]["protocol"]
    assert saved_manifest["devices"] == original_manifest["devices"]


def test_pair_model_recognizes_device_saved_with_noncanonical_smiles(tmp_path):
    manifest = read_manifest(MODELS_DIRECTORY / "08d2663")
    manifest["devices"]["rows"]["acceptor_smiles"][0] = "c1ccc2c(c1)N=S=N2"
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    candidates = pandas.read_csv(MODELS_DIRECTORY / "pair_candidates.csv").query("smiles == 'c1ccc2nsnc2c1'")
    assert ml.screen(tmp_path, candidates, "D1")["left_out"][0] == "in the device table"
