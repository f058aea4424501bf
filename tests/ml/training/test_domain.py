"""The `out_of_domain` column, and intervals for groups outside the training data."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from devices import build_descriptor_table, build_device_table

from qcflow import ml
from qcflow.loop import suggest
from qcflow.ml.training.intervals import compute_group_quantiles, compute_residual_quantiles

DATASET = pandas.read_csv(Path(__file__).parents[3] / "datasets/results.csv")
PENTACENE = "c1ccc2cc3cc4cc5ccccc5cc4cc3cc2c1"
TARGETS = ["lambda_h_ev", "lambda_e_ev"]
FAST_OPTIONS = {"model": "linear", "features": "1.1", "quiet": True}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return ml.train(DATASET, TARGETS, tmp_path_factory.mktemp("model"), **FAST_OPTIONS).model_directory


@pytest.mark.parametrize(
    ("smiles", "expected_violation"),
    [
        (PENTACENE, "size: 22 heavy atoms"),
        ("Cc1ccc(C)[te]1", "elements: Te"),
        ("c1ccccc1N=[N+]=[N-]", "chemistry: N=N bond"),
        ("c1ccc2cccc2cc1", "chemistry: 7-membered ring"),
        ("C=CC=CC=CC=C", "chemistry: similarity"),
    ],
)
def test_out_of_domain_molecule_reports_violation(model_directory, smiles, expected_violation):
    assert ml.predict(model_directory, smiles)["out_of_domain"][0].startswith(expected_violation)


def test_molecules_similar_to_training_data_are_in_domain(model_directory):
    assert (ml.load_model(model_directory).held_out["out_of_domain"] != "").mean() < 0.15
    assert list(ml.predict(model_directory, ["Cc1cc2sc(C)cc2s1", "C1CC"])["out_of_domain"]) == ["", ""]


@pytest.mark.parametrize(
    ("smiles", "labelled_targets", "expected"),
    [
        ("c1ccccc1" + "C" * 60, TARGETS, "size: 22 heavy atoms, nearest in training data 14"),
        ("c1ccccc1" + "C" * 16, TARGETS, "size: 22 conjugated atoms"),
        ("c1ccc2cc3cc4cc5ncccc5cc4cc3cc2c1", TARGETS[:1], "lambda_e_ev size: 22 heavy atoms"),
    ],
)
def test_one_large_molecule_does_not_cover_pentacene(smiles, labelled_targets, expected):
    large_molecule_row = (
        DATASET[:1]
        .assign(smiles=smiles, flags="", lambda_e_ev=np.nan)
        .assign(**dict.fromkeys(labelled_targets, 0.2))
    )
    model = ml.train(pandas.concat([DATASET, large_molecule_row]), TARGETS, **FAST_OPTIONS)
    assert ml.predict(model, PENTACENE)["out_of_domain"][0].startswith(expected)


def test_suggest_explain_and_screen_report_out_of_domain(model_directory):
    assert suggest(model_directory, [PENTACENE], 1, quiet=True)["out_of_domain"][0].startswith("size")
    explanation = ml.explain(model_directory, molecule=PENTACENE, samples=3)
    assert explanation["out_of_domain"].str.startswith("size").all()
    table = build_device_table()
    model = ml.train_pairs(ml.load_devices(table, "PCE"), trials=0, quiet=True)
    train_smiles = table["acceptor_smiles"][0]
    candidates = build_descriptor_table([train_smiles, train_smiles]).assign(
        smiles=[train_smiles, "c1cc[te]c1"]
    )
    ranking = ml.screen(model, candidates, "D1", keep_known=True, max_lumo=np.inf, min_sum_f=0, quiet=True)
    violations = ranking.set_index("smiles")["out_of_domain"]
    assert violations[train_smiles] == "" and "acceptor elements: Te" in violations["c1cc[te]c1"]


def test_group_quantiles_cover_new_group():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(5), [100, 40, 20, 10, 10])
    coverages = []
    for _ in range(300):
        errors = rng.normal(size=5)[groups] + 0.7 * rng.normal(size=len(groups))
        new_errors = rng.normal(size=200) * np.hypot(1, 0.7)
        bounds = compute_residual_quantiles(errors), compute_group_quantiles(errors, groups)
        coverages.append([((low <= new_errors) & (new_errors <= high)).mean() for low, high in bounds])
    pooled_coverage, group_coverage = np.mean(coverages, axis=0)
    assert pooled_coverage < 0.8 and 0.86 < group_coverage < 0.95


def test_rows_without_family_do_not_narrow_intervals(library):
    rng = np.random.default_rng(0)
    table = library[:400].assign(family=[f"f{index % 4}" if index < 32 else "" for index in range(400)])
    table["y"] = table["family"].map({"": 0, "f0": 1, "f1": -1, "f2": 1, "f3": -1}) + rng.normal(0, 0.05, 400)
    model = ml.train(ml.load_data(table, "y", families="family", keep_outliers=True), **FAST_OPTIONS)
    predictions = ml.predict(model, list(library["smiles"][400:440]))
    assert ((predictions["y_low"] < -0.9) & (predictions["y_high"] > 0.9)).mean() > 0.7
