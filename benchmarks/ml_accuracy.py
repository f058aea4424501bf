"""The default model against a fixed LightGBM baseline and tuned published models, on the same split.

The published models are those of J. Mater. Chem. C, doi:10.1039/d5tc04408a.
DATA contains ocelot.csv: the OCELOT chromophores of Bhat et al., Chem. Sci. 2023, doi:10.1039/d2sc04676h.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas
from rdkit import Chem

from qcflow import ml
from qcflow.ml.data.splits import make_holdout_split, sample_rows_by_key, shuffle_key_groups
from qcflow.ml.model_selection.optuna_search import tune_hyperparameters
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.training.calibration import CalibratedModel, list_calibration_blocks, predict_calibration_folds
from qcflow.ml.utils.metrics import score_targets

TARGETS = ["lambda_h_ev", "lambda_e_ev"]
BASELINE_HYPERPARAMETERS = {
    "n_estimators": 1500,
    "learning_rate": 0.03,
    "num_leaves": 63,
    "colsample_bytree": 0.15,
}
BASELINES = {
    "baseline": ModelConfig("lightgbm", "2.5", BASELINE_HYPERPARAMETERS),
    "baseline, unfiltered": ModelConfig("lightgbm", "2.5", BASELINE_HYPERPARAMETERS, correlation=1.0),
}
# That paper's best model for each target.
PUBLISHED_MODELS = {"lambda_h_ev": "svm-rbf", "lambda_e_ev": "lightgbm"}
MAX_SMALL_HEAVY_ATOMS = 18
SMALL_TRAIN_COUNT = 1000
SMALL_TEST_COUNT = 600


def evaluate_default_model(path: Path, options: argparse.Namespace) -> None:
    """Train as `qcflow train` does with no options; the scores are those of the fit on 80% of the rows."""
    start_time = time.process_time()
    model = ml.train(path, TARGETS, options.save, overwrite=True)
    print_scores(model.scores, start_time)
    held_out = model.held_out
    for target in TARGETS:
        low, high = held_out[f"{target}_low"], held_out[f"{target}_high"]
        y = held_out[target]
        row_metrics = {
            "mae": (held_out[f"{target}_pred"] - y).abs(),
            "coverage": y.between(low, high),
            "width": high - low,
        }
        similarity_bins = pandas.cut(held_out["similarity"], [0, 0.4, 0.55, 0.7, 1], include_lowest=True)
        groups = pandas.DataFrame(row_metrics).groupby(similarity_bins)
        print(target, groups.mean().assign(rows=groups.size()).round(3), sep="\n")


def evaluate_baselines(path: Path, _options: argparse.Namespace) -> None:
    data = ml.load_data(path, TARGETS)
    for name, model_config in BASELINES.items():
        fit_and_print_scores(name, model_config, data, *make_holdout_split(data.smiles, 0.2, 0))


def evaluate_published_models(path: Path, options: argparse.Namespace) -> None:
    for target, model in PUBLISHED_MODELS.items():
        data = ml.load_data(path, target)
        search = ml.Search(options.trials, options.tuning_molecules)
        fit_and_print_scores(
            f"{model}, tuned",
            ModelConfig(model, "2.5"),
            data,
            *make_holdout_split(data.smiles, 0.2, 0),
            search,
        )


def evaluate_on_small_molecules(path: Path, _options: argparse.Namespace) -> None:
    data = ml.load_data(path, TARGETS)
    heavy_atom_counts = np.array([Chem.MolFromSmiles(smiles).GetNumHeavyAtoms() for smiles in data.smiles])
    data = data[np.flatnonzero(heavy_atom_counts <= MAX_SMALL_HEAVY_ATOMS)]
    sample_indices = np.concatenate(
        [
            sample_rows_by_key(data.smiles, SMALL_TRAIN_COUNT, 0),
            *shuffle_key_groups(data.smiles, 0)[:SMALL_TEST_COUNT],
        ]
    )
    test_smiles = set(data.smiles[np.concatenate(shuffle_key_groups(data.smiles, 0)[:SMALL_TEST_COUNT])])
    xtb_config = ModelConfig(features="default+xtb")
    data, features = data[sample_indices].featurize_rows(list_calibration_blocks(xtb_config), quiet=False)
    print(data.format_summary())
    is_test_row = data.rows["smiles"].isin(test_smiles)
    train_indices, test_indices = np.flatnonzero(~is_test_row), np.flatnonzero(is_test_row)

    start_time = time.process_time()
    intervals = predict_calibration_folds(
        xtb_config, features, data.y, data.smiles, train_indices
    ).fit_intervals(data.y, None)
    prediction = CalibratedModel.from_training_data(
        xtb_config, intervals, features[train_indices], data.y[train_indices]
    ).predict_intervals(features[test_indices])
    coverage = ((prediction.low <= data.y[test_indices]) & (data.y[test_indices] <= prediction.high)).mean(
        axis=0
    )
    scores = pandas.DataFrame(score_targets(TARGETS, data.y[test_indices], prediction.value))
    print_scores(scores.assign(model="default+xtb", coverage=coverage), start_time)
    for name, model_config in ({"default": ModelConfig()} | BASELINES).items():
        fit_and_print_scores(name, model_config, data, train_indices, test_indices)


def fit_and_print_scores(
    name: str,
    model_config: ModelConfig,
    data: ml.Dataset,
    train_indices: np.ndarray,
    test_indices: np.ndarray,
    search: ml.Search | None = None,
) -> None:
    featurized_data, features = data.featurize_rows(model_config.required_blocks, quiet=False)
    assert len(featurized_data) == len(data), "rows without features would invalidate the split indices"
    start_time = time.process_time()
    if search:
        model_config = tune_hyperparameters(
            model_config, features[train_indices], data.y[train_indices], data.smiles[train_indices], search
        )
        print(model_config.hyperparameters)
    y_pred, _ = model_config.fit_model(
        features[train_indices], data.y[train_indices]
    ).predict_with_disagreement(features[test_indices])
    print_scores(
        pandas.DataFrame(score_targets(data.targets, data.y[test_indices], y_pred)).assign(model=name),
        start_time,
    )


def print_scores(scores: pandas.DataFrame, start_time: float) -> None:
    print(
        scores.round(4).to_string(index=False),
        f"{time.process_time() - start_time:.0f} s of CPU\n",
        sep="\n",
        flush=True,
    )


if __name__ == "__main__":
    experiments = {
        "default": evaluate_default_model,
        "baseline": evaluate_baselines,
        "study": evaluate_published_models,
        "small": evaluate_on_small_molecules,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "--only", choices=experiments, action="append", help="run only this experiment; may be repeated"
    )
    parser.add_argument("--save", type=Path, metavar="MODEL", help="save the default model here")
    parser.add_argument("--trials", type=int, default=12, help="for tuning the published models")
    parser.add_argument("--tuning-molecules", type=int, default=2000, help="for tuning the published models")
    arguments = parser.parse_args()
    for experiment_name in arguments.only or experiments:
        experiments[experiment_name](arguments.data / "ocelot.csv", arguments)
