"""Training of a model on labelled molecules, with scores on a held-out test set."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.dataset import Dataset, load_data, require_labels
from qcflow.ml.data.sources import TableSource
from qcflow.ml.data.splits import compute_split_keys, make_holdout_split
from qcflow.ml.model_selection.optuna_search import Search, tune_hyperparameters
from qcflow.ml.model_selection.schemes import Scheme, ValidationPlan
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.models.registry import Hyperparameters
from qcflow.ml.training.calibration import (
    CalibratedModel,
    IntervalPredictions,
    list_calibration_blocks,
    predict_calibration_folds,
)
from qcflow.ml.training.model import Model, check_model_directory, get_library_versions
from qcflow.ml.training.prediction import build_prediction_columns
from qcflow.ml.utils.metrics import score_targets
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

MIN_MOLECULE_COUNT = 30
LINEAR_BASELINE = "linear baseline"
MEAN_BASELINE = "mean baseline"


def train(
    data: Dataset | TableSource | Sequence[TableSource],
    targets: str | Sequence[str] = (),
    output: str | Path | None = None,
    *,
    model: str = "default",
    features: str | None = None,
    params: Hyperparameters | None = None,
    correlation: float | None = None,
    search: Search = Search(),  # noqa: B008 (frozen)
    split: str | None = None,
    scheme: Scheme | str | None = None,
    test_fraction: float = 0.2,
    refit: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    executor: Executor | None = None,
    quiet: bool = False,
) -> Model:
    """Tune, calibrate, fit and score a model of single molecules.

    The correlation filter, scaler, hyperparameters, intervals and model are fitted on the training rows
    alone, and scored on the test rows.

    Parameters
    ----------
    data
        A `Dataset`, or projects, files or DataFrames. For reading options, pass the result of `load_data`.
    targets
        Names of the target columns. Optional with a `Dataset`.
    output
        Directory to save the model in; None saves nothing.
    model
        Model name.
    features
        Feature set; None selects the model's default.
    params
        Hyperparameters to keep fixed during tuning.
    correlation
        Of two features whose |Pearson r| exceeds this, the later is dropped; 1 keeps all. None selects the
        default for the model and feature set.
    search
        Budget of the hyperparameter search.
    split
        `random`, `scaffold` or `group`. The default is `group` if `data` has groups, and otherwise `random`.
        It cannot be combined with a scheme.
    scheme
        A `Scheme` or its name, which then selects the test rows and the tuning folds. The default is LOGO for
        data loaded with families, and otherwise no scheme.
    test_fraction
        Approximate fraction of rows to hold out.
    refit
        Whether to fit again on all rows after scoring, with the same hyperparameters.
    seed
        Seed of the split, the search and the model.
    overwrite
        Whether to replace a model in `output`.
    executor
        Executor for the features; None computes them in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    Model
        The trained model, with its test scores.

    Raises
    ------
    InputError
        If an argument is invalid, there are fewer than 30 labelled molecules, or `output` may not be written.
    """
    model_config = ModelConfig(model, features, params or {}, correlation, seed)
    if output is not None:
        check_model_directory(Path(output), overwrite)
    requested_split = split
    data, split = resolve_dataset_and_split(data, targets, split)
    scheme = Scheme.from_families(data.families, scheme) if scheme or "family" in data.rows else None
    if scheme and requested_split:
        raise InputError(
            f"--split {requested_split} cannot be combined with a scheme, which defines the split; "
            "to hold out scaffolds, pass --families scaffold"
        )
    data, feature_table = data.featurize_rows(list_calibration_blocks(model_config), executor, quiet)
    require_labels(data, MIN_MOLECULE_COUNT)
    print_message = ProgressDisplay(quiet).print_message
    print_message(data.format_summary())

    validation = ValidationPlan(scheme, data.families, data.smiles, seed) if scheme else None
    if validation:
        split_keys = validation.test_keys
        split = validation.scheme.label
        train_indices, test_indices = validation.make_holdout_split(test_fraction)
    else:
        split_keys = compute_split_keys(list(data.smiles), split, data.groups)
        train_indices, test_indices = make_holdout_split(split_keys, test_fraction, seed)
    print_message(
        f"Training on {format_count(len(train_indices), 'row')}; "
        f"{len(test_indices):,} are held out ({split} split)."
    )
    train_features = feature_table[train_indices]
    y_train = data.y[train_indices]
    model_config = tune_hyperparameters(
        model_config, train_features, y_train, (validation or split_keys)[train_indices], search, quiet
    )
    keys_are_families = scheme is not None and scheme.is_extrapolation
    groups = split_keys if keys_are_families or (scheme is None and split != "random") else None
    calibration_predictions = predict_calibration_folds(
        model_config, feature_table, data.y, split_keys, train_indices, keys_are_families, quiet
    )
    intervals = calibration_predictions.fit_intervals(data.y, groups)
    calibrated_model = CalibratedModel.from_training_data(model_config, intervals, train_features, y_train)
    test_predictions = calibrated_model.predict_intervals(feature_table[test_indices])

    linear_baseline = make_linear_baseline(model_config).fit_model(train_features, y_train)
    baseline_predictions = {
        LINEAR_BASELINE: linear_baseline.predict_with_disagreement(feature_table[test_indices])[0],
        MEAN_BASELINE: np.nanmean(y_train, axis=0),
    }
    scores = _build_score_table(model, data[test_indices], test_predictions, baseline_predictions)
    if refit:
        print_message(f"Scored; fitting again on all {format_count(len(data), 'row')}.")
        if groups is not None:
            # There may be few groups, so the calibration also uses the residuals of the test groups.
            calibration_predictions.add_split(
                calibrated_model.fitted_model, feature_table, train_indices, test_indices
            )
            intervals = calibration_predictions.fit_intervals(data.y, groups)
        calibrated_model = CalibratedModel.from_training_data(model_config, intervals, feature_table, data.y)
    about = {
        "data_sha256": data.sha256,
        "sources": list(data.rows["source"].unique()),
        "levels_of_theory": data.levels,
        "recipes": data.recipe_names,
        "rows": len(data),
        "dropped": dict(data.dropped_counts),
        "split": split,
        "test_rows": len(test_indices),
        "refitted_on_all_rows": refit,
        "seed": seed,
        "versions": get_library_versions(),
    }
    trained_model = Model(
        data.targets,
        calibrated_model,
        scores,
        _build_held_out_table(data[test_indices], test_predictions),
        about,
    )
    if output is not None:
        trained_model.save(output, overwrite)
    return trained_model


def make_linear_baseline(model_config: ModelConfig) -> ModelConfig:
    return ModelConfig("linear", "+".join(model_config.blocks) or "morgan", correlation=1.0)


def resolve_dataset_and_split(
    data: Dataset | TableSource | Sequence[TableSource], targets: str | Sequence[str], split: str | None
) -> tuple[Dataset, str]:
    """Return the dataset and the split name, both validated before any features are computed."""
    if not isinstance(data, Dataset):
        data = load_data(data, targets)
    elif targets and data.targets != ([targets] if isinstance(targets, str) else list(targets)):
        raise InputError(
            f"data was loaded with the targets {', '.join(data.targets)}, not targets={targets!r}"
        )
    require_labels(data, MIN_MOLECULE_COUNT)
    split = split or ("group" if data.has_groups else "random")
    # Raises InputError if the split is invalid.
    compute_split_keys(list(data.smiles[:1]), split, data.groups and data.groups[:1])
    return data, split


def _build_score_table(
    model_name: str,
    test_dataset: Dataset,
    predictions: IntervalPredictions,
    baseline_predictions: dict[str, np.ndarray],
) -> pandas.DataFrame:
    is_labelled = np.isfinite(test_dataset.y)
    is_covered = pandas.DataFrame(
        (predictions.low <= test_dataset.y) & (test_dataset.y <= predictions.high)
    ).where(is_labelled)
    widths = pandas.DataFrame(predictions.high - predictions.low).where(is_labelled)
    scores = pandas.DataFrame(
        {"model": name, **row}
        for name, y_pred in ({model_name: predictions.value} | baseline_predictions).items()
        for row in score_targets(test_dataset.targets, test_dataset.y, y_pred)
    )
    scores["coverage"] = is_covered.astype(float).mean()
    scores["interval_width"] = widths.mean()
    scores = scores.iloc[np.argsort(scores.index % len(test_dataset.targets), kind="stable")]
    return scores[["target", *scores.columns.drop("target")]].reset_index(drop=True)


def _build_held_out_table(test_dataset: Dataset, predictions: IntervalPredictions) -> pandas.DataFrame:
    labels = dict(zip(test_dataset.targets, test_dataset.y.T, strict=True))
    molecules = {"id": list(test_dataset.rows["id"]), "smiles": test_dataset.smiles}
    return pandas.DataFrame(molecules | labels | build_prediction_columns(test_dataset.targets, predictions))
