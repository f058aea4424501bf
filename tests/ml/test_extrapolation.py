from pathlib import Path

import numpy as np
import pandas
import pytest
from devices import build_device_table
from typer.testing import CliRunner

from qcflow import ml
from qcflow.cli import app
from qcflow.cli.ml import options
from qcflow.ml.evaluation import group_metrics
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.pairs.evaluator import PairEvaluator
from qcflow.ml.pairs.regressor import PAIR_MODEL_NAMES


def run_command(command_line, expected_exit_code=0):
    result = CliRunner().invoke(app, f"{command_line} --workers 1".split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


@pytest.fixture
def working_directory(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.head(60).to_csv("data.csv", index=False)
    build_device_table().to_csv("devices.csv", index=False)
    return tmp_path


@pytest.mark.parametrize("scheme", ["logo", "loo-extrapolation"])
def test_held_out_family_does_not_leak_into_tuning_or_fit(scheme):
    def run_extrapolation(table):
        devices = ml.load_devices(table, "PCE", families="kind", keep_outliers=True)
        report = ml.extrapolate(devices, schemes=scheme, trials=10, quiet=True)
        return report.predictions, report.hyperparameters.set_index("left_out")["hyperparameters"]

    table = build_device_table()
    original_predictions, original_params = run_extrapolation(table)
    table.loc[table["kind"] == "nitro", "PCE"] *= -5
    # The scaler also excludes the family: one outlier does not change the predictions for its other rows.
    table.loc[6, "acceptor_sum_f"] = 1000
    perturbed_predictions, perturbed_params = run_extrapolation(table)
    is_compared = (original_predictions["family"] == "nitro") & (original_predictions["id"] != "line:7")
    np.testing.assert_allclose(
        original_predictions["predicted"][is_compared],
        perturbed_predictions["predicted"][is_compared],
        rtol=1e-6,
    )
    assert (
        original_params["nitro"] == perturbed_params["nitro"]
        and original_params["nitrile"] != perturbed_params["nitrile"]
    )


def test_pooled_scores_and_bootstrap_intervals_match_theory():
    rng = np.random.default_rng(0)
    y = rng.normal(size=400)
    families = np.repeat(np.arange(8), 50)
    y_pred_by_model = {"m": y + rng.normal(size=8)[families], "linear baseline": y + 3}
    common_columns = {"target": "y", "scheme": "s", "features": "", "measured": y}
    table = pandas.concat(
        pandas.DataFrame(common_columns | {"model": model_name, "predicted": y_pred})
        for model_name, y_pred in y_pred_by_model.items()
    )
    row_scores, family_scores = (
        group_metrics.compute_pooled_scores(table, [np.arange(400), keys]).iloc[0]
        for keys in (np.arange(400), families)
    )
    rmse = np.mean((y_pred_by_model["m"] - y) ** 2) ** 0.5
    assert list(row_scores[["rmse", "gain", "r"]]) == pytest.approx(
        [rmse, 3 - rmse, np.corrcoef(y, y_pred_by_model["m"])[0, 1]]
    )
    errors = np.abs(y_pred_by_model["m"] - y)
    assert row_scores["mae_high"] - row_scores["mae_low"] == pytest.approx(
        2 * 1.96 * errors.std() / 400**0.5, rel=0.15
    )
    # A family's rows share their error, so there are 8 observations here and not 400.
    assert family_scores["mae_high"] - family_scores["mae_low"] > 4 * (
        row_scores["mae_high"] - row_scores["mae_low"]
    )


def test_classification_metrics_handle_threshold_ties():
    y = np.array([1, 2, 3, 4, 5])
    y_pred = np.array([4, 1, 4, 4, 1])
    metrics = group_metrics.compute_classification_metrics(y, y_pred, 3)
    assert [metrics[name] for name in ("accuracy", "precision", "recall", "f1")] == [0.4, 1 / 3, 0.5, 0.4]
    assert (
        group_metrics.compute_classification_metrics(y, y_pred, 3, count_ties_as_correct=True)["accuracy"]
        == 0.6
    )


def test_evaluate_cli_writes_device_curve_and_resumes_from_cache(working_directory, monkeypatch):
    command_line = "evaluate devices.csv --target PCE --model pair-ridge --families kind --trials 10"
    command_line += " --folds 3 --curve --size 6"
    output = run_command(command_line)
    assert "36 rows in 3 families; 12 in none" in output and "always above" in output
    curve = pandas.read_csv("extrapolation/regrouping_curve.csv")
    assert list(curve["grouping"].unique()) == ["families", "6 random"] and set(curve["test_rows"]) == {36}
    assert Path("extrapolation/regrouping_curve.png").stat().st_size > 1000
    family_scores = pandas.read_csv("extrapolation/families.csv").set_index(["model", "family"])
    table = build_device_table()
    is_nitro = table["kind"] == "nitro"
    expected_bias = table["PCE"][~is_nitro].mean() - table["PCE"][is_nitro].mean()
    assert family_scores.loc[("mean baseline", "nitro"), "bias"] == pytest.approx(expected_bias, abs=1e-6)
    monkeypatch.delattr(PairEvaluator, "predict_outer_fold")
    assert run_command(command_line) == output


def test_evaluate_cli_scores_molecules_under_every_scheme(working_directory):
    command_line = "evaluate data.csv --target hole --model knn --features 1.1 --families core"
    run_command(f"{command_line} --scheme all --trials 2 --folds 2")
    scores = pandas.read_csv("extrapolation/scores.csv").set_index(["scheme", "model"])["rmse"]
    assert len(scores) == 9
    assert scores["logo-extrapolation", "mean baseline"] > scores["loo-interpolation", "linear baseline"]


def test_train_holds_out_whole_families_in_testing_and_tuning(working_directory, table, monkeypatch):
    cores = table.set_index("smiles")["core"]
    families_by_fit = []
    original_fit_model = ModelConfig.fit_model
    monkeypatch.setattr(
        ModelConfig,
        "fit_model",
        lambda self, features, *args: (
            families_by_fit.append(set(cores[features.smiles])) or original_fit_model(self, features, *args)
        ),
    )
    run_command(
        "train data.csv --target hole -o m --model knn --features 1.1 --families core --trials 1 --no-refit"
    )
    model = ml.load_model("m")
    [test_family] = set(cores[model.held_out["smiles"]])
    assert model.about["split"] == "logo-extrapolation"
    assert not any(test_family in families for families in families_by_fit)
    assert [len(families) for families in families_by_fit[:4]] == [3] * 4


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("evaluate data.csv --target hole --scheme logo", "with --families"),
        ("evaluate data.csv --target hole --families core --scheme best", "unknown scheme"),
        ("evaluate data.csv --target hole --balanced", "--balanced needs --families"),
        ("evaluate data.csv --target hole --families core --split scaffold", "--split does not apply"),
        ("evaluate data.csv --target hole --families core --subsample 9", "--subsample does not apply"),
        ("evaluate devices.csv --target PCE --model pair-knn --model rf", "not 'rf'"),
        ("evaluate devices.csv --target PCE --model pair-knn --curve", "needs --families"),
        ("train data.csv --target hole -o m --descriptor level", "--descriptor needs --model"),
        ("train data.csv --target hole -o m --model pair-ridge", "has no fingerprints"),
        ("train devices.csv --target FF -o m --model pair-ridge", "no column 'FF'; give --target"),
        ("train devices.csv --target PCE -o m --model pair-ridge --descriptor pce", "it is the target"),
        ("train devices.csv --target PCE -o m --model pair-ridge --param C=1", "no hyperparameter 'C'"),
        ("train devices.csv --target PCE -o m --model pair-ridge --families N=[N+]", "too few families"),
    ],
)
def test_invalid_options_are_reported_and_write_no_output(working_directory, command_line, message):
    assert message in run_command(command_line, 2)
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "devices.csv"]


def test_help_names_every_pair_model_and_scheme():
    assert tuple(options.PAIR_MODEL_NAMES.split(", ")) == PAIR_MODEL_NAMES
    assert all(name in options.SCHEME_NAMES for name in ml.SCHEMES)
