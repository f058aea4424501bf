"""The default model: a weighted mean of boosted trees and a Gaussian process with boosted residuals."""

from collections.abc import Sequence
from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas

from qcflow.ml.features.blocks import FEATURE_BLOCKS, get_column_names
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.gaussian_process import KernelInputs, MultiTargetGp, fit_gaussian_process
from qcflow.ml.models.predictors import LightGbmPredictor
from qcflow.ml.models.scaling import FeatureScaler
from qcflow.ml.models.serialization import serializable
from qcflow.ml.utils.parallel import get_thread_count

# For n rows the Gaussian process takes 4 n² bytes, and prediction is O(n). The trees use all rows.
MAX_GP_ROWS = 22_000
_GP_WEIGHT = 0.75
_MAX_KERNEL_DESCRIPTORS = 200
_MAX_FINGERPRINT_BITS = 400
# The number of boosting rounds is `round_count_factor` × √(row count).
# A Huber loss with a small `alpha` estimates the median, which minimises the mean absolute error.
_BOOSTER_PARAMS = {"round_count_factor": 14, "alpha": 0.3, "feature_fraction": 0.1}
_RESIDUAL_BOOSTER_PARAMS = {
    "round_count_factor": 8,
    "alpha": 0.15,
    "feature_fraction": 0.25,
    "extra_trees": True,
}


@serializable("Warp", fields={"knee": "asinh_scale", "centre": "centre", "scale": "scale"})
@dataclass(frozen=True)
class TargetTransform:
    """Standardisation of a target, preceded by asinh(y / `asinh_scale`) unless `asinh_scale` is 0.

    λ is skewed and its errors grow with its value. Unlike a logarithm, asinh accepts negative labels.
    """

    asinh_scale: float
    centre: float
    scale: float

    @classmethod
    def from_labels(cls, y: np.ndarray) -> "TargetTransform":
        low, median, high = np.nanquantile(y, [0.05, 0.5, 0.95])
        asinh_scale = float(0.3 * median) if low > 0 and high - median > median - low else 0.0
        asinh_values = cls(asinh_scale, 0.0, 1.0).transform(y)
        return cls(asinh_scale, float(np.nanmean(asinh_values)), float(np.nanstd(asinh_values)) or 1.0)

    def transform(self, y: np.ndarray) -> np.ndarray:
        return ((np.arcsinh(y / self.asinh_scale) if self.asinh_scale else y) - self.centre) / self.scale

    def inverse_transform(self, z: np.ndarray) -> np.ndarray:
        asinh_values = z * self.scale + self.centre
        return self.asinh_scale * np.sinh(asinh_values) if self.asinh_scale else asinh_values


@serializable(
    "Blend",
    fields={
        "inputs": "scaler",
        "warps": "target_transforms",
        "trees": "trees",
        "kernel_columns": "kernel_columns",
        "processes": "gp",
        "corrections": "residual_trees",
        "process_share": "gp_weight",
    },
)
@dataclass(frozen=True)
class TreeGpEnsemble:
    scaler: FeatureScaler
    target_transforms: list[TargetTransform]
    trees: list[LightGbmPredictor]
    kernel_columns: np.ndarray
    gp: MultiTargetGp
    residual_trees: list[LightGbmPredictor]
    gp_weight: float

    def predict_with_disagreement(self, features: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
        x = self.scaler.transform(features)
        gp_outputs = self.gp.predict_targets(
            KernelInputs(features.blocks["environments"], x[:, self.kernel_columns])
        )
        gp_predictions = np.column_stack(
            [
                outputs[:, 0] + trees.predict(_append_gp_outputs(x, outputs))
                for outputs, trees in zip(gp_outputs, self.residual_trees, strict=True)
            ]
        )
        tree_predictions = np.column_stack([trees.predict(x) for trees in self.trees])
        weighted_mean = self.gp_weight * gp_predictions + (1 - self.gp_weight) * tree_predictions
        predictions = np.column_stack(
            [
                transform.inverse_transform(z)
                for transform, z in zip(self.target_transforms, weighted_mean.T, strict=True)
            ]
        )
        return predictions, np.abs(gp_predictions - tree_predictions)


def fit_ensemble(features: FeatureTable, blocks: Sequence[str], y: np.ndarray, seed: int) -> TreeGpEnsemble:
    target_transforms = [TargetTransform.from_labels(column) for column in y.T]
    z = np.column_stack(
        [
            _clip_outliers(transform.transform(labels))
            for transform, labels in zip(target_transforms, y.T, strict=True)
        ]
    )
    # Average duplicate molecules, which would bias the noise estimate low or make the kernel singular.
    z = pandas.DataFrame(z).groupby(features.smiles, sort=False).mean().to_numpy()
    features = features[~pandas.Index(features.smiles).duplicated()]

    scaler = FeatureScaler.from_features(
        features, [name for block in blocks for name in _select_block_columns(features, block)]
    )
    x = scaler.transform(features)
    boosters = [
        _train_booster(x[is_labelled], column[is_labelled], _BOOSTER_PARAMS, seed)
        for column, is_labelled in zip(z.T, np.isfinite(z.T), strict=True)
    ]
    relevances = [_compute_descriptor_relevances(booster) for booster in boosters]
    kernel_columns = np.flatnonzero(np.sum(relevances, axis=(0, 1)))

    gp_indices = _sample_gp_rows(z, seed)
    points = KernelInputs(features.blocks["environments"][gp_indices], x[np.ix_(gp_indices, kernel_columns)])
    target_gps = []
    residual_trees = []
    for column, relevance in zip(z.T, relevances, strict=True):
        target_gp, loo_outputs = fit_gaussian_process(
            points, column[gp_indices], relevance[:, kernel_columns], seed
        )
        labelled_rows = gp_indices[np.isfinite(column[gp_indices])]
        residual_booster = _train_booster(
            _append_gp_outputs(x[labelled_rows], loo_outputs),
            column[labelled_rows] - loo_outputs[:, 0],
            _RESIDUAL_BOOSTER_PARAMS,
            seed,
        )
        target_gps.append(target_gp)
        residual_trees.append(LightGbmPredictor(residual_booster.model_to_string()))
    trees = [LightGbmPredictor(booster.model_to_string()) for booster in boosters]
    return TreeGpEnsemble(
        scaler,
        target_transforms,
        trees,
        kernel_columns,
        MultiTargetGp(points, target_gps),
        residual_trees,
        _GP_WEIGHT,
    )


def _append_gp_outputs(x: np.ndarray, gp_outputs: np.ndarray) -> np.ndarray:
    """Append `gp_outputs`, and the three neighbour estimates minus the GP prediction, to `x`."""
    return np.column_stack([x, gp_outputs, gp_outputs[:, 1:4] - gp_outputs[:, :1]]).astype(np.float32)


def _clip_outliers(z: np.ndarray) -> np.ndarray:
    """Clip extreme labels, which would dominate the squared loss of the Gaussian process."""
    low, high = np.nanquantile(z, [0.02, 0.98])
    return np.clip(z, low - (high - low) / 2, high + (high - low) / 2) if high > low else z


def _select_block_columns(features: FeatureTable, block: str) -> list[str]:
    """Return all descriptors, or a fingerprint's most frequent bits; the kernel covers rare ones."""
    names = get_column_names(block)
    if not FEATURE_BLOCKS[block].bit_count:
        return list(names)
    frequent_bits = np.argsort(-features.blocks[block].sum(axis=0), kind="stable")[:_MAX_FINGERPRINT_BITS]
    return [names[bit] for bit in np.sort(frequent_bits)]


def _train_booster(
    x: np.ndarray, z: np.ndarray, booster_params: dict[str, float], seed: int
) -> lightgbm.Booster:
    """Train LightGBM, with the numbers of trees and of leaves proportional to √(row count)."""
    sqrt_row_count = np.sqrt(len(z))
    settings: dict[str, object] = {
        "objective": "huber",
        "learning_rate": 0.06,
        "num_leaves": int(np.clip(sqrt_row_count / 2, 4, 63)),
        "min_data_in_leaf": int(np.clip(len(z) / 20, 2, 15)),
        "max_bin": 63,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": get_thread_count(),
        "verbose": -1,
        **booster_params,
    }
    settings.pop("round_count_factor")
    round_count = int(booster_params["round_count_factor"] * min(sqrt_row_count, 200))
    return lightgbm.train(settings, lightgbm.Dataset(x, z, params=settings), round_count)


def _compute_descriptor_relevances(booster: lightgbm.Booster) -> np.ndarray:
    """Return two normalised weightings of the highest-gain descriptors: by gain² and by √gain."""
    gain = booster.feature_importance("gain").astype(float)
    gain[np.argsort(-gain, kind="stable")[_MAX_KERNEL_DESCRIPTORS:]] = 0
    weightings = np.array([gain**2, np.sqrt(gain)])
    return weightings / np.maximum(weightings.sum(axis=1, keepdims=True), 1e-30)


def _sample_gp_rows(z: np.ndarray, seed: int) -> np.ndarray:
    """Sample at most `MAX_GP_ROWS` row indices, favouring rows labelled for a target with few labels."""
    is_labelled = np.isfinite(z)
    priority = (is_labelled / is_labelled.sum(axis=0)).max(axis=1) / (
        1 - np.random.default_rng(seed).random(len(z))
    )
    return np.sort(np.argsort(-priority)[:MAX_GP_ROWS])
