"""Conformal prediction intervals, scaled by the expected error of each molecule."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from qcflow.ml.models.serialization import serializable

_TAIL_QUANTILES = (0.05, 0.95)
# Prior means, bounds and precisions of the slopes of log(error) in the covariates: dissimilarity, predicted
# value and disagreement. The first has a positive lower bound, so dissimilarity always widens an interval.
_PRIOR_SLOPES = np.array([1.0, 0.0, 0.0])
_SLOPE_BOUNDS = [(0.3, 5.0), (-1.0, 1.0), (0.0, 3.0)]
_PRIOR_PRECISION = np.array([1.0, 25.0, 4.0])
_MAX_SYMMETRIC_GROUP_COUNT = 10


@serializable(
    "Interval",
    fields={
        "centre": "prediction_mean",
        "spread": "prediction_std",
        "slopes": "slopes",
        "scaled_errors": "residual_quantiles",
        "least_similarity": "min_similarity",
        "label_range": "label_range",
    },
)
@dataclass(frozen=True)
class ConformalInterval:
    """The interval of one target, scaled by dissimilarity, predicted value and model disagreement.

    The calibration does not cover molecules below `min_similarity`. Their interval widens towards
    `label_range`, which is the interval without any model.
    """

    prediction_mean: float
    prediction_std: float
    slopes: np.ndarray
    residual_quantiles: np.ndarray
    min_similarity: float
    label_range: np.ndarray

    @classmethod
    def from_predictions(
        cls,
        y: np.ndarray,
        y_pred: np.ndarray,
        disagreement: np.ndarray,
        similarity: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> "ConformalInterval":
        """Calibrate on out-of-fold predictions. Pass `groups` if whole groups were held out."""
        prediction_mean = float(y_pred.mean())
        prediction_std = float(y_pred.std()) or 1.0
        covariates = _build_scale_covariates(
            (y_pred - prediction_mean) / prediction_std, disagreement, similarity
        )
        # Clip the errors, so that a few wrong labels do not dominate the slopes.
        absolute_errors = (
            np.minimum(np.abs(y - y_pred), np.quantile(np.abs(y - y_pred), 0.98)) + 1e-12 * prediction_std
        )

        def compute_laplace_loss(slopes: np.ndarray) -> float:
            log_scale = covariates @ slopes
            negative_log_likelihood = (
                len(absolute_errors) * np.log(np.mean(absolute_errors * np.exp(-log_scale))) + log_scale.sum()
            )
            return negative_log_likelihood + _PRIOR_PRECISION @ (slopes - _PRIOR_SLOPES) ** 2 / 2

        slopes = minimize(compute_laplace_loss, _PRIOR_SLOPES, bounds=_SLOPE_BOUNDS).x
        scaled_residuals = (y - y_pred) / np.exp(covariates @ slopes)
        residual_quantiles = (
            compute_residual_quantiles(scaled_residuals)
            if groups is None
            else compute_group_quantiles(scaled_residuals, groups)
        )
        return cls(
            prediction_mean,
            prediction_std,
            slopes,
            residual_quantiles,
            float(np.quantile(similarity, 0.02)),
            np.quantile(y, _TAIL_QUANTILES),
        )

    def compute_bounds(
        self, y_pred: np.ndarray, disagreement: np.ndarray, similarity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        scale = np.exp(
            _build_scale_covariates(
                (y_pred - self.prediction_mean) / self.prediction_std, disagreement, similarity
            )
            @ self.slopes
        )
        low, high = y_pred + np.outer(self.residual_quantiles, scale)
        # The widening is complete at half of `min_similarity`.
        widening_fraction = np.clip(2 - 2 * similarity / max(self.min_similarity, 1e-6), 0, 1)
        label_low, label_high = self.label_range
        widened_low = low - widening_fraction * np.maximum(low - label_low, 0)
        widened_high = high + widening_fraction * np.maximum(label_high - high, 0)
        return widened_low, widened_high


def compute_residual_quantiles(residuals: np.ndarray) -> np.ndarray:
    """Compute the bounds, one on each side of 0, that enclose 90% of new residuals."""
    # Weibull's plotting position: k / (n + 1) of new residuals are below the k-th of n sorted residuals.
    lower_quantile, upper_quantile = np.quantile(residuals, _TAIL_QUANTILES, method="weibull")
    return np.array([min(lower_quantile, 0), max(upper_quantile, 0)])


def compute_group_quantiles(residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Compute the bounds of `compute_residual_quantiles` for a molecule of a new group.

    The residuals within a group share its bias, so the sample size is the number of groups, not of rows.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    weights = 1 / group_sizes[group_indices]
    # A new group is within the range of K others with probability (K - 1) / (K + 1).
    tail_probability = _TAIL_QUANTILES[0] * (group_count - 1) / (group_count + 1)
    lower_quantile, upper_quantile = np.quantile(
        residuals, [tail_probability, 1 - tail_probability], weights=weights, method="inverted_cdf"
    )
    # A few groups do not determine the sign of a new group's bias, so the shorter side is extended.
    absolute_quantile = np.quantile(
        np.abs(residuals), 1 - 2 * tail_probability, weights=weights, method="inverted_cdf"
    )
    bounds = np.maximum([-lower_quantile, upper_quantile], 0)
    bounds += min(1, _MAX_SYMMETRIC_GROUP_COUNT / group_count) * np.maximum(absolute_quantile - bounds, 0)
    return bounds * [-1, 1]


def _build_scale_covariates(
    z_score: np.ndarray, disagreement: np.ndarray, similarity: np.ndarray
) -> np.ndarray:
    return np.column_stack([1 - similarity, np.clip(z_score, -2.5, 2.5), np.minimum(disagreement, 1.0)])
