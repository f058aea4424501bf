"""Metrics of out-of-fold predictions: pooled with bootstrap intervals, by family, and by threshold."""

from collections.abc import Sequence

import numpy as np
import pandas

from qcflow.ml.training.trainer import LINEAR_BASELINE
from qcflow.ml.utils.metrics import compute_metrics

_BOOTSTRAP_RESAMPLE_COUNT = 1000
_TAIL_QUANTILES = (0.025, 0.975)
_RUN_KEY_COLUMNS = ["target", "scheme", "model", "features"]


def compute_pooled_scores(
    predictions: pandas.DataFrame, groupings: Sequence[np.ndarray], seed: int = 0
) -> pandas.DataFrame:
    """Compute each model's metrics with 95% bootstrap intervals.

    `gain` is the linear baseline's RMSE minus the model's. `predictions` holds one scheme, and its index
    points into each of `groupings`, whose equal keys are resampled together. Each interval spans those of all
    groupings, because a few families can agree by chance.
    """
    rows = []
    for _, target_rows in predictions.groupby("target", sort=False):
        baseline_pred = target_rows["predicted"][target_rows["model"] == LINEAR_BASELINE].to_numpy()
        for run_key, run_rows in target_rows.groupby(_RUN_KEY_COLUMNS, sort=False):
            y = run_rows["measured"].to_numpy()
            y_pred = run_rows["predicted"].to_numpy()
            row = dict(zip(_RUN_KEY_COLUMNS, run_key, strict=True)) | compute_metrics(y, y_pred)
            bootstrap_metrics = pandas.DataFrame(
                _bootstrap_metrics(y, y_pred, baseline_pred, keys[run_rows.index], seed) for keys in groupings
            )
            rows.append(
                row
                | {
                    name: values.min() if "_low" in name else values.max()
                    for name, values in bootstrap_metrics.items()
                }
            )
    return pandas.DataFrame(rows)


def compute_family_scores(predictions: pandas.DataFrame) -> pandas.DataFrame:
    """Compute MAE, RMSE and `bias` (mean of predicted minus measured) by family; '' means no family."""
    errors = predictions["predicted"] - predictions["measured"]
    table = (
        predictions.assign(error=errors, absolute_error=errors.abs(), squared_error=errors**2)
        .sort_values("family", kind="stable")
        .groupby([*_RUN_KEY_COLUMNS, "family"], sort=False)
        .agg(
            test_rows=("error", "size"),
            mae=("absolute_error", "mean"),
            rmse=("squared_error", "mean"),
            bias=("error", "mean"),
        )
    )
    return table.assign(rmse=table["rmse"] ** 0.5).reset_index()


def compute_quartile_scores(predictions: pandas.DataFrame) -> pandas.DataFrame:
    """Compute classification metrics at each quartile of the labels, with an `always above` baseline."""
    rows = []
    for (target, scheme), scheme_rows in predictions.groupby(["target", "scheme"], sort=False):
        rows_by_run = dict(iter(scheme_rows.groupby(["model", "features"], sort=False)))
        first_run_rows = next(iter(rows_by_run.values()))
        rows_by_run["always above", ""] = first_run_rows.assign(predicted=np.inf)
        rows += [
            {"target": target, "scheme": scheme, "model": model, "features": features}
            | compute_classification_metrics(
                run_rows["measured"].to_numpy(), run_rows["predicted"].to_numpy(), threshold
            )
            for threshold in compute_quartiles(first_run_rows["measured"].to_numpy())
            for (model, features), run_rows in rows_by_run.items()
        ]
    return pandas.DataFrame(rows)


def compute_quartiles(y: np.ndarray) -> list[float]:
    return np.quantile(y, [0.25, 0.5, 0.75]).tolist()


def compute_classification_metrics(
    y: np.ndarray, y_pred: np.ndarray, threshold: float, count_ties_as_correct: bool = False
) -> dict[str, float]:
    """Compute the confusion counts and their ratios, with values above `threshold` as positive.

    With `count_ties_as_correct`, a label equal to `threshold` takes the predicted class.
    """
    is_predicted_positive = y_pred > threshold
    is_positive = np.where(count_ties_as_correct & (y == threshold), is_predicted_positive, y > threshold)
    tp, fp, tn, fn = (
        int(mask.sum())
        for mask in (
            is_predicted_positive & is_positive,
            is_predicted_positive & ~is_positive,
            ~is_predicted_positive & ~is_positive,
            ~is_predicted_positive & is_positive,
        )
    )
    ratios = {
        "accuracy": (tp + tn, len(y)),
        "precision": (tp, tp + fp),
        "recall": (tp, tp + fn),
        "f1": (2 * tp, 2 * tp + fp + fn),
    }
    counts = {"threshold": threshold, "tp": tp, "fp": fp, "tn": tn, "fn": fn}
    return counts | {
        name: numerator / denominator if denominator else np.nan
        for name, (numerator, denominator) in ratios.items()
    }


def _bootstrap_metrics(
    y: np.ndarray, y_pred: np.ndarray, baseline_pred: np.ndarray, keys: np.ndarray, seed: int
) -> dict[str, float]:
    # Every metric follows from per-group sums, so a resample is a weighted sum over the groups.
    u = y - y.mean()
    v = y_pred - y_pred.mean()
    errors = y_pred - y
    terms = [np.ones(len(y)), np.abs(errors), errors**2, (baseline_pred - y) ** 2, u, v, u * u, v * v, u * v]
    group_sums = pandas.DataFrame(np.column_stack(terms)).groupby(keys).sum().to_numpy()
    rng = np.random.default_rng(seed)
    group_count = len(group_sums)
    resampled_sums = [
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) @ group_sums
        for _ in range(_BOOTSTRAP_RESAMPLE_COUNT)
    ]
    # The first sample is the original data, which gives the point estimates.
    totals = np.array([group_sums.sum(axis=0), *resampled_sums]).T
    mae, mse, baseline_mse, u, v, uu, vv, uv = totals[1:] / totals[0]
    has_variance = (uu - u * u > 1e-12 * uu) & (vv - v * v > 1e-12 * vv)
    r = (uv - u * v) / np.sqrt(np.where(has_variance, (uu - u * u) * (vv - v * v), np.nan))
    metrics = {"mae": mae, "rmse": mse**0.5, "r": r, "gain": baseline_mse**0.5 - mse**0.5}
    row = {name: float(values[0]) for name, values in metrics.items()}
    for name, values in metrics.items():
        row[f"{name}_low"], row[f"{name}_high"] = pandas.Series(values[1:]).quantile(_TAIL_QUANTILES)
    return row
