"""Single-target predictors that store a fitted estimator's parameters as plain arrays or text.

Unlike a pickle, they load without executing code, and with any later version of the library.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import lightgbm
import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KNeighborsRegressor

from qcflow.ml.models.serialization import serializable
from qcflow.ml.utils.parallel import get_thread_count
from qcflow.ml.utils.similarity import make_row_slices


class Predictor(Protocol):
    def predict(self, x: np.ndarray) -> np.ndarray: ...


@serializable("Layers", fields={"weights": "weights", "biases": "biases"})
@dataclass(frozen=True)
class FeedForwardPredictor:
    """Linear layers with ReLU between them. A linear model is one layer."""

    weights: list[np.ndarray]
    biases: list[np.ndarray]

    def predict(self, x: np.ndarray) -> np.ndarray:
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0) if depth else x) @ weight + bias
        return x[:, 0]


@serializable(
    "SupportVectors",
    fields={"vectors": "vectors", "coefficients": "coefficients", "intercept": "intercept", "gamma": "gamma"},
)
@dataclass(frozen=True)
class SupportVectorPredictor:
    vectors: np.ndarray
    coefficients: np.ndarray
    intercept: float
    gamma: float

    def predict(self, x: np.ndarray) -> np.ndarray:
        predictions = np.full(len(x), self.intercept)
        for batch in make_row_slices(len(x) if len(self.vectors) else 0):
            predictions[batch] += rbf_kernel(x[batch], self.vectors, gamma=self.gamma) @ self.coefficients
        return predictions


@serializable("Neighbours", fields={"x": "x", "y": "y", "count": "neighbour_count", "weights": "weights"})
@dataclass(frozen=True)
class NearestNeighbourPredictor:
    x: np.ndarray
    y: np.ndarray
    neighbour_count: int
    weights: str

    def predict(self, x: np.ndarray) -> np.ndarray:
        regressor = KNeighborsRegressor(
            min(self.neighbour_count, len(self.y)), weights=self.weights, algorithm="brute"
        )
        return regressor.fit(self.x, self.y).predict(x)


@serializable(
    "Forest",
    fields={
        "sizes": "node_counts",
        "children": "children",
        "feature": "feature",
        "threshold": "threshold",
        "value": "value",
        "cover": "node_sample_weight",
        "weights": "weights",
        "offset": "offset",
        "median": "uses_median",
    },
)
@dataclass(frozen=True)
class ForestPredictor:
    """Concatenated scikit-learn trees, combined by weighted sum or, as in AdaBoost, weighted median."""

    node_counts: np.ndarray
    children: np.ndarray  # left and right node indices within each tree; -1 at a leaf
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray
    node_sample_weight: np.ndarray
    weights: np.ndarray
    offset: float
    uses_median: bool

    @classmethod
    def from_estimators(
        cls, estimators: Any, weights: Any, offset: float = 0.0, uses_median: bool = False
    ) -> "ForestPredictor":
        trees = [estimator.tree_ for estimator in estimators]
        children_left, children_right, *node_arrays = (
            np.concatenate([getattr(tree, name).ravel() for tree in trees])
            for name in (
                "children_left",
                "children_right",
                "feature",
                "threshold",
                "value",
                "weighted_n_node_samples",
            )
        )
        feature, threshold, value, node_sample_weight = node_arrays
        node_counts = np.array([tree.node_count for tree in trees])
        tree_weights = np.ones(len(trees)) * weights
        return cls(
            node_counts,
            np.column_stack([children_left, children_right]),
            feature,
            threshold,
            value,
            node_sample_weight,
            tree_weights,
            offset,
            uses_median,
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        root_indices = np.cumsum(self.node_counts) - self.node_counts
        node_indices = np.tile(root_indices, (len(x), 1))
        for _ in range(self.node_counts.max()):
            row, tree = np.nonzero(self.children[node_indices, 0] >= 0)
            if not len(row):
                break
            split_nodes = node_indices[row, tree]
            is_right = x[row, self.feature[split_nodes]] > self.threshold[split_nodes]
            node_indices[row, tree] = root_indices[tree] + self.children[split_nodes, is_right.astype(int)]
        leaf_values = self.value[node_indices]
        if self.uses_median:
            return np.quantile(leaf_values, 0.5, axis=1, weights=self.weights, method="inverted_cdf")
        return self.offset + leaf_values @ self.weights


@serializable("LightGbmTrees", fields={"text": "model_string"})
@dataclass(frozen=True)
class LightGbmPredictor:
    model_string: str

    @cached_property
    def booster(self) -> lightgbm.Booster:
        return lightgbm.Booster(model_str=self.model_string)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.booster.predict(x, num_threads=get_thread_count()))


@serializable("XgboostTrees", fields={"json": "model_json"})
@dataclass(frozen=True)
class XgboostPredictor:
    model_json: str

    @cached_property
    def booster(self) -> Any:
        import xgboost

        return xgboost.Booster(
            {"nthread": get_thread_count()}, model_file=bytearray(self.model_json.encode())
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.booster.inplace_predict(x)
