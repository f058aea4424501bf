"""Tables 1 and 3 of Zhao, del Cueto and Troisi, Digital Discovery 2022, 1, 266, doi:10.1039/d2dd00004k.

DIRECTORY has their data (MIT licence): pairs.csv, fingerprints.csv and, in expected/, hyperparameters.csv,
predictions.csv and knn_loo_authors.csv. The exit status is 1 if a prediction differs from those by over 1e-6.
"""

import argparse
import time
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas

from qcflow import ml
from qcflow.ml.evaluation.group_metrics import compute_classification_metrics, compute_quartiles
from qcflow.ml.utils.metrics import compute_metrics

TOLERANCE = 1e-6
PUBLISHED_KNN = ml.PairRegressor(
    "knn", gamma_descriptors=0.3835, gamma_donor=4.0445, gamma_acceptor=0.5520, n_neighbors=3
)
RUN_COLUMNS = ["scheme", "features"]
TUNING_CASES = [
    (ml.Scheme("logo"), "physical"),
    (ml.Scheme("logo", balanced=True), "physical"),
    (ml.Scheme("logo"), "fingerprints"),
    (ml.Scheme("loo-extrapolation"), "physical"),
    (ml.Scheme("loo-extrapolation"), "fingerprints"),
    (ml.Scheme("loo-interpolation", folds=5), "physical"),
    (ml.Scheme("loo-interpolation", folds=5), "fingerprints"),
]


def predict_as_published(
    devices: ml.Devices, regressor: ml.PairRegressor, features: str, family: str
) -> pandas.Series:
    """Predict a held-out family, or `all` rows leave-one-out. As in the paper, the scaler sees every row."""
    X = devices.X(features)
    y = devices.y
    test_index_sets = (
        list(np.arange(len(y))[:, None]) if family == "all" else [np.flatnonzero(devices.families == family)]
    )
    predict_out_of_fold = regressor.fit(X, y).make_out_of_fold_predictor(X, y, test_index_sets)
    return pandas.Series(predict_out_of_fold({}), name="predicted").dropna()


def predict_with_published_hyperparameters(devices: ml.Devices, data_directory: Path) -> pandas.DataFrame:
    frames = []
    for row in pandas.read_csv(data_directory / "expected" / "hyperparameters.csv").itertuples():
        regressor = ml.PairRegressor("ridge", row.gamma_phys, row.gamma_donor, row.gamma_acceptor, row.alpha)
        frame = (
            predict_as_published(devices, regressor, row.features, row.group).rename_axis("row").reset_index()
        )
        frames.append(
            frame.assign(scheme=row.scheme, features=row.features, measured=devices.y[frame["row"]])
        )
    scheme_indices = {name: index for index, name in enumerate(ml.SCHEMES)}
    return pandas.concat(frames).sort_values(
        "scheme", key=lambda schemes: schemes.str.lower().map(scheme_indices), kind="stable"
    )


def build_table_1(predictions: pandas.DataFrame) -> pandas.DataFrame:
    return pandas.DataFrame(
        dict(zip(RUN_COLUMNS, run, strict=True))
        | compute_metrics(rows["measured"].to_numpy(), rows["predicted"].to_numpy())
        | {"r": rows["measured"].corr(rows["predicted"])}
        for run, rows in predictions.groupby(RUN_COLUMNS, sort=False)
    )[[*RUN_COLUMNS, "test_rows", "rmse", "r", "r2"]]


def build_table_3(predictions: pandas.DataFrame) -> pandas.DataFrame:
    physical_predictions = predictions[
        (predictions["features"] == "physical") & (predictions["scheme"] != "LOO-interpolation")
    ]
    return pandas.DataFrame(
        {"scheme": scheme}
        | compute_classification_metrics(
            y, rows["predicted"].to_numpy(), threshold, count_ties_as_correct=True
        )
        for scheme, rows in physical_predictions.groupby("scheme", sort=False)
        for y in [rows["measured"].to_numpy()]
        for threshold in compute_quartiles(y)
    )


def compute_prediction_differences(
    devices: ml.Devices, predictions: pandas.DataFrame, data_directory: Path
) -> dict[str, pandas.Series]:
    """Return each model's predictions minus the expected ones; NaN for a row that only one side has."""
    index_columns = [*RUN_COLUMNS, "row"]
    expected_ridge = pandas.read_csv(
        data_directory / "expected" / "predictions.csv", index_col=index_columns
    )["predicted"]
    expected_knn = pandas.read_csv(data_directory / "expected" / "knn_loo_authors.csv", index_col="row")[
        "predicted"
    ]
    return {
        "kernel ridge": predictions.set_index(index_columns)["predicted"] - expected_ridge,
        "k-NN": predict_as_published(devices, PUBLISHED_KNN, "both", "all") - expected_knn,
    }


def evaluate_tuned_models(
    devices: ml.Devices, scheme_names: Collection[str], trial_count: int | None, seed: int
) -> None:
    extrapolations = []
    for scheme, features in TUNING_CASES:
        if scheme.name in scheme_names:
            start_time = time.process_time()
            extrapolation = ml.extrapolate(
                devices, features=features, schemes=scheme, trials=trial_count, seed=seed, quiet=True
            )
            print(
                f"Tuned {scheme.label}, {features}, in {time.process_time() - start_time:.1f} CPU s",
                flush=True,
            )
            extrapolations.append(extrapolation)
    score_columns = [
        "scheme",
        "model",
        "features",
        "rmse",
        "rmse_low",
        "rmse_high",
        "r",
        "gain_low",
        "gain_high",
    ]
    scores = pandas.concat(extrapolation.scores for extrapolation in extrapolations).drop_duplicates(
        score_columns[:3]
    )
    print_table(
        "Retuned, with the scaler inside the fold", scores.sort_values("scheme", kind="stable")[score_columns]
    )
    first_extrapolation = extrapolations[0]
    print_table(
        "Hyperparameters of the first scheme",
        first_extrapolation.hyperparameters[["left_out", "hyperparameters"]],
    )
    print_table(
        "Classification under the first scheme",
        first_extrapolation.thresholds.drop(columns=["target", "scheme", "features"]),
    )


def print_table(title: str, table: pandas.DataFrame) -> None:
    print(f"\n{title}\n{table.to_string(index=False, float_format='{:.3f}'.format, na_rep='-')}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--tune", action="store_true", help="also repeat the hyperparameter search")
    parser.add_argument("--scheme", action="append", choices=ml.SCHEMES, help="tune only under this scheme")
    parser.add_argument("--trials", type=int, help="trials in each hyperparameter search")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data_directory = options.data_directory
    if not (data_directory / "pairs.csv").is_file():
        parser.error(f"{data_directory} has no pairs.csv")

    devices = ml.load_devices(
        data_directory / "pairs.csv",
        "PCE",
        families="group",
        fingerprints=data_directory / "fingerprints.csv",
    )
    predictions = predict_with_published_hyperparameters(devices, data_directory)
    print_table("Table 1: published hyperparameters", build_table_1(predictions))
    print_table("Table 3: physical models, above or below each quartile", build_table_3(predictions))
    differences_by_model = compute_prediction_differences(devices, predictions, data_directory)
    for name, model_differences in differences_by_model.items():
        max_difference = model_differences.abs().max(skipna=False)
        print(
            f"{name}: {len(model_differences):,} predictions differ from the expected values "
            f"by at most {max_difference:.1e}"
        )
    if options.tune:
        evaluate_tuned_models(devices, options.scheme or ml.SCHEMES, options.trials, options.seed)
    if not all(
        (model_differences.abs() <= TOLERANCE).all() for model_differences in differences_by_model.values()
    ):
        raise SystemExit(f"The predictions do not match to {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
