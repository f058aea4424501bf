"""SHAP values: each feature's contribution to each molecule's prediction, in the target's units."""

from dataclasses import dataclass

import numpy as np

from qcflow.errors import InputError
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.config import FittedModel, TabularModel
from qcflow.ml.models.ensemble import TreeGpEnsemble
from qcflow.ml.models.predictors import ForestPredictor, LightGbmPredictor, Predictor, XgboostPredictor
from qcflow.utils.progress import ProgressDisplay

KERNEL_TERM = "kernel:similar training molecules"


@dataclass(frozen=True)
class Attribution:
    """SHAP values of one target. `base_value` plus the sum of a row of `shap_values` is its prediction."""

    feature_names: list[str]
    feature_values: np.ndarray
    shap_values: np.ndarray
    base_value: float


def require_named_features(fitted_model: FittedModel) -> TreeGpEnsemble | TabularModel:
    if not isinstance(fitted_model, TreeGpEnsemble | TabularModel):
        raise InputError("a graph network has no named features to explain; train another type of model")
    return fitted_model


def compute_attributions(
    fitted_model: TreeGpEnsemble | TabularModel,
    features: FeatureTable,
    background_features: FeatureTable,
    quiet: bool,
) -> list[Attribution]:
    """Compute an `Attribution` for each target.

    Additive tree models use exact TreeSHAP. Other models use permutation sampling, with the median of
    `background_features` as the background.
    """
    feature_names = fitted_model.scaler.columns
    feature_values = features.to_dense_matrix(feature_names)
    x = fitted_model.scaler.transform(features)
    background = np.quantile(
        fitted_model.scaler.transform(background_features), 0.5, axis=0, method="lower", keepdims=True
    )
    if isinstance(fitted_model, TabularModel):
        shap_results = (
            _compute_shap_values(predictor, x, background, quiet) for predictor in fitted_model.predictors
        )
        return [
            Attribution(
                feature_names, feature_values, shap_values * scale, float(base_value * scale + centre)
            )
            for (shap_values, base_value), centre, scale in zip(
                shap_results, fitted_model.centre, fitted_model.scale, strict=True
            )
        ]
    attributions = []
    for trees, target_transform, predictions in zip(
        fitted_model.trees,
        fitted_model.target_transforms,
        fitted_model.predict_with_disagreement(features)[0].T,
        strict=True,
    ):
        shap_values, base_value = _compute_shap_values(trees, x, background, quiet)
        # The trees predict the transformed target. Scaling by the secant slope of the inverse transform
        # converts their SHAP values to the target's units and preserves additivity.
        target_base_value = float(target_transform.inverse_transform(np.array(base_value)))
        shap_sums = shap_values.sum(axis=1)
        shap_sums = np.where(np.abs(shap_sums) < 1e-6, 1e-6, shap_sums)
        tree_predictions = target_transform.inverse_transform(base_value + shap_sums)
        secant_slopes = (tree_predictions - target_base_value) / shap_sums
        shap_values = shap_values * secant_slopes[:, None]
        kernel_term = predictions - target_base_value - shap_values.sum(axis=1)
        padded_values = np.column_stack([feature_values, np.full(len(x), np.nan)])
        attributions.append(
            Attribution(
                [*feature_names, KERNEL_TERM],
                padded_values,
                np.column_stack([shap_values, kernel_term]),
                target_base_value,
            )
        )
    return attributions


def _compute_shap_values(
    predictor: Predictor, x: np.ndarray, background: np.ndarray, quiet: bool
) -> tuple[np.ndarray, float]:
    # LightGBM and XGBoost implement TreeSHAP, which avoids importing shap (several seconds).
    if isinstance(predictor, LightGbmPredictor):
        contributions = np.asarray(predictor.booster.predict(x, pred_contrib=True))
        return contributions[:, :-1], float(contributions[0, -1])
    if isinstance(predictor, XgboostPredictor):
        import xgboost

        contributions = predictor.booster.predict(xgboost.DMatrix(x), pred_contribs=True)
        return contributions[:, :-1], float(contributions[0, -1])
    import shap

    if isinstance(predictor, ForestPredictor) and not predictor.uses_median:
        explanation = shap.TreeExplainer(_to_shap_tree_model(predictor))(x)
        return explanation.values, float(np.ravel(explanation.base_values)[0])
    explainer = shap.PermutationExplainer(predictor.predict, background, seed=0)
    shap_rows = []
    with ProgressDisplay(quiet).track_count("Explaining", len(x)) as advance:
        for row in x:
            shap_rows.append(
                explainer(row[None], max_evals=2 * len(row) + 1, batch_size=2000, silent=True).values[0]
            )
            advance(1)
    return np.array(shap_rows), float(predictor.predict(background)[0])


def _to_shap_tree_model(forest: ForestPredictor) -> dict[str, object]:
    """Convert `forest` to the dictionary format that `shap.TreeExplainer` accepts for custom trees."""
    node_arrays = {
        "children_left": forest.children[:, 0],
        "children_right": forest.children[:, 1],
        "children_default": forest.children[:, 0],
        "features": forest.feature,
        "thresholds": forest.threshold,
        "values": (forest.value * np.repeat(forest.weights, forest.node_counts))[:, None],
        "node_sample_weight": forest.node_sample_weight,
    }
    end_offsets = np.cumsum(forest.node_counts)
    trees = [
        {name: nodes[end - node_count : end] for name, nodes in node_arrays.items()}
        for end, node_count in zip(end_offsets, forest.node_counts, strict=True)
    ]
    return {"trees": trees, "base_offset": forest.offset, "input_dtype": np.float32}
