import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from devices import ACCEPTORS, DONORS, build_descriptor_table, build_device_table
from sklearn.base import clone

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.model_selection.out_of_fold import cross_predict_estimator
from qcflow.ml.pairs.regressor import parse_on_bits

REPOSITORY_ROOT = Path(__file__).parents[3]
ZHAO_DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data" / "nfa"


@pytest.fixture(scope="module")
def devices():
    return ml.load_devices(build_device_table(), "PCE", families="kind")


@pytest.mark.parametrize("kind", ["ridge", "svr", "knn"])
def test_out_of_fold_predictor_matches_refitting(devices, kind):
    X = devices.X("both")
    y = devices.y
    test_sets = [np.array([3, 20, 7]), np.array([11])]
    regressor = ml.PairRegressor(kind, gamma_descriptors=0.3, standardise=False)
    actual = clone(regressor).fit(X, y).make_out_of_fold_predictor(X, y, test_sets)({})
    np.testing.assert_allclose(actual, cross_predict_estimator(regressor, X, y, test_sets), atol=1e-8)


def test_kernel_matches_documented_formula():
    X_train = pandas.DataFrame({"x": [1.0], "donor": ["1 2 3"], "acceptor": ["5"]})
    regressor = ml.PairRegressor("ridge", 0.1, 2, 3, alpha=1, standardise=False).fit(X_train, [8])
    [value] = regressor.predict(pandas.DataFrame({"x": [3.0], "donor": ["2 3 4"], "acceptor": ["6"]}))
    assert value == pytest.approx(8 / 2 * np.exp(-0.1 * 2**2 - 2 * 0.5**2 - 3 * 1**2))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"gamma_descriptors": -1}, "gamma_descriptors must be a finite number of at least 0, not -1"),
        ({"alpha": 0}, "alpha must be a finite number above 0, not 0"),
        ({"kind": "svr", "C": np.inf}, "C must be a finite number above 0, not inf"),
        ({"kind": "knn", "n_neighbors": 1.5}, "n_neighbors must be an integer above 0, not 1.5"),
    ],
)
def test_invalid_hyperparameter_error_states_valid_range(devices, params, message):
    with pytest.raises(InputError, match=message):
        ml.PairRegressor(**params).fit(devices.X(), devices.y)


def test_zero_gamma_disables_its_distance(devices):
    X = devices.X("both")
    X_without_donor = X.drop(columns="donor")
    actual = ml.PairRegressor(gamma_donor=0).fit(X, devices.y).predict(X)
    expected = ml.PairRegressor().fit(X_without_donor, devices.y).predict(X_without_donor)
    np.testing.assert_allclose(actual, expected)


def test_stored_bits_and_smiles_agree(devices):
    table = build_device_table().assign(row=range(48))
    bits = table[["row"]].assign(
        **{
            f"{side}_on_bits": [
                " ".join(map(str, parse_on_bits(smiles))) for smiles in table.pop(f"{side}_smiles")
            ]
            for side in ("donor", "acceptor")
        }
    )
    bit_devices = ml.load_devices(table, "PCE", fingerprints=bits[::-1].rename(columns=str.upper))
    with pytest.raises(InputError, match="nothing matches the device on line 1"):
        ml.load_devices(table, "PCE", fingerprints=bits[1:])
    actual, expected = (
        ml.PairRegressor()
        .fit(train_devices.X("fingerprints"), train_devices.y)
        .predict(devices.X("fingerprints"))
        for train_devices in (bit_devices, devices)
    )
    np.testing.assert_allclose(actual, expected)


def test_spreadsheet_csv_export_loads(devices, tmp_path):
    lines = (
        build_device_table()
        .rename(columns=lambda name: name.replace("_", " ").title())
        .to_csv(sep=";", index=False)
        .split("\n")
    )
    path = tmp_path / "devices.csv"
    path.write_text("\r\n".join(["Our cells", "", *lines[:9], ";;", *lines[9:]]), "utf-8-sig")
    loaded_devices = ml.load_devices(path, "pce", families="kind")
    pandas.testing.assert_frame_equal(
        loaded_devices.rows.drop(columns="line"), devices.rows.drop(columns="line")
    )


def test_descriptors_are_looked_up_in_computed_molecules(devices):
    smiles_table = build_device_table()[["donor_smiles", "acceptor_smiles", "PCE"]]
    computed_devices = ml.load_devices(
        smiles_table, "PCE", computed=build_descriptor_table([*DONORS[:3], *ACCEPTORS])
    )
    assert computed_devices.dropped == {"without donor_homo_ev": 12}
    pandas.testing.assert_frame_equal(computed_devices.X(), devices.X()[:36])
    assert computed_devices.methods == devices.methods


@pytest.mark.parametrize(
    ("invalid_cells", "message"),
    [
        ({"PCE": "high"}, "line 3: PCE is 'high'"),
        ({"donor_sum_f": "1,5"}, "decimals with a point"),
        ({"acceptor_smiles": "C1CC"}, "line 3: acceptor_smiles"),
        ({"level_of_theory": "hf/sto-3g"}, "mixes levels of theory"),
    ],
)
def test_invalid_cell_raises_descriptive_error(invalid_cells, message):
    table = build_device_table().astype(object)
    table.loc[2, list(invalid_cells)] = list(invalid_cells.values())
    with pytest.raises(InputError, match=message):
        ml.load_devices(table, "PCE")


def test_pair_model_round_trips_and_corruption_is_reported(devices, tmp_path):
    model = ml.train_pairs(devices, tmp_path, features="both", params={"alpha": 0.5}, trials=5, quiet=True)
    loaded_model = ml.load_pair_model(tmp_path)
    X = devices.X("both")
    assert loaded_model.hyperparameters["alpha"] == 0.5
    np.testing.assert_array_equal(loaded_model.regressor.predict(X), model.regressor.predict(X))
    with pytest.raises(InputError, match="qcflow screen"):
        ml.load_model(tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_text())
    del manifest["devices"]["rows"]["donor_sum_f"]
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="damaged"):
        ml.load_pair_model(tmp_path)


def test_search_rejects_unstable_alpha_for_indefinite_kernel():
    # These Tanimoto distances have no Euclidean embedding.
    X = pandas.DataFrame({"donor": ["1", "1 2", "1 2 3", "1 2 3 4", "2", "3 4", "4", "1 4"]})
    y = np.arange(8.0)
    regressor = ml.PairRegressor(gamma_donor=0.1).fit(X, y)
    predict_test_sets = regressor.make_out_of_fold_predictor(X, y, [np.array([0])], stable_only=True)
    assert np.isnan(predict_test_sets({"alpha": 1e-5})[0]) and np.isfinite(predict_test_sets({"alpha": 1})[0])
    with pytest.raises(InputError, match="stable fit"):
        ml.FamilySearchCV(regressor, {"alpha": (1e-6, 1e-5)}, "loo-interpolation", trials=5).fit(X, y)


def test_benchmark_reproduces_tables_of_zhao_et_al(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["extrapolation.py", str(ZHAO_DATA_DIRECTORY)])
    # The benchmark exits on a mismatch.
    runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "extrapolation.py"), run_name="__main__")
    output_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for row in pandas.read_csv(ZHAO_DATA_DIRECTORY / "expected" / "table1.csv").itertuples():
        assert [
            row.scheme,
            row.features,
            str(row.n),
            *(f"{x:.3f}" for x in (row.rmse, row.r, row.r2)),
        ] in output_rows
    for row in pandas.read_csv(ZHAO_DATA_DIRECTORY / "expected" / "table3.csv").itertuples():
        counts = [row.scheme, f"{row.threshold:.3f}", *map(str, (row.TP, row.FP, row.TN, row.FN))]
        assert counts in [line[:6] for line in output_rows]


def test_singular_kernel_and_single_random_group_are_rejected(devices):
    with pytest.raises(InputError, match="larger alpha"):
        ml.PairRegressor(alpha=1e-300, gamma_descriptors=0).fit(devices.X(), devices.y)
    with pytest.raises(InputError, match="random groups, not 1"):
        ml.load_devices(build_device_table(), "PCE", families="random:1")
