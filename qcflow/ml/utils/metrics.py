"""Regression metrics that ignore missing (NaN) labels."""

from collections.abc import Sequence

import numpy as np


def compute_metrics(y: np.ndarray, y_pred: np.ndarray) -> dict[str, float]:
    """Return one target's test row count, MAE, RMSE and R². An undefined metric is NaN."""
    is_labelled = np.isfinite(y)
    errors = (y_pred - y)[is_labelled]
    if not len(errors):
        return {"test_rows": 0, "mae": np.nan, "rmse": np.nan, "r2": np.nan}
    mse = float(np.mean(errors**2))
    variance = float(y[is_labelled].var())
    return {
        "test_rows": len(errors),
        "mae": float(np.abs(errors).mean()),
        "rmse": mse**0.5,
        "r2": 1 - mse / variance if variance else np.nan,
    }


def compute_mean_rmse(y: np.ndarray, y_pred: np.ndarray, weights: np.ndarray) -> float:
    """Return the row-weighted RMSE, averaged over targets. `y` has shape (rows,) or (rows, targets)."""
    is_labelled = np.isfinite(y).reshape(len(y), -1)
    squared_errors = np.where(is_labelled, (y_pred - y).reshape(is_labelled.shape) ** 2, 0)
    weight_sums = weights @ is_labelled
    return float(np.sqrt((weights @ squared_errors)[weight_sums > 0] / weight_sums[weight_sums > 0]).mean())


def score_targets(targets: Sequence[str], y: np.ndarray, y_pred: np.ndarray) -> list[dict[str, str | float]]:
    """Return the metrics of each target. `y_pred` has shape (rows, targets), or (targets,) if constant."""
    return [
        {"target": target, **compute_metrics(y[:, index], y_pred[..., index])}
        for index, target in enumerate(targets)
    ]
