"""The registry of standard models: each one's fit function and hyperparameter search space."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from qcflow.errors import InputError
from qcflow.ml.models.predictors import (
    FeedForwardPredictor,
    ForestPredictor,
    LightGbmPredictor,
    NearestNeighbourPredictor,
    Predictor,
    SupportVectorPredictor,
    XgboostPredictor,
)
from qcflow.ml.utils.parallel import get_thread_count

# Up to this row count n, the kernel is precomputed: many times faster than libsvm's, but 12 n² bytes.
_MAX_PRECOMPUTED_KERNEL_ROWS = 17_000

Hyperparameters = dict[str, Any]


@dataclass(frozen=True)
class HyperparameterRange:
    """A hyperparameter's default and bounds. The search is log-uniform, over integers if these are ints."""

    default: float
    low: float
    high: float


@dataclass(frozen=True)
class ModelSpec:
    fit_predictor: Callable[[np.ndarray, np.ndarray, Hyperparameters, int], Predictor]
    search_space: dict[str, HyperparameterRange]


def _fit_adaboost(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    base_estimator = tree.DecisionTreeRegressor(
        max_depth=params.pop("max_depth"), max_features=params.pop("max_features")
    )
    model = ensemble.AdaBoostRegressor(base_estimator, random_state=seed, **params).fit(x, y)
    return ForestPredictor.from_estimators(
        model.estimators_, model.estimator_weights_[: len(model.estimators_)], uses_median=True
    )


def _fit_gradient_boosting(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    model = ensemble.GradientBoostingRegressor(random_state=seed, **params).fit(x, y)
    return ForestPredictor.from_estimators(
        model.estimators_[:, 0], model.learning_rate, offset=float(y.mean())
    )


def _fit_random_forest(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    model = ensemble.RandomForestRegressor(random_state=seed, n_jobs=get_thread_count(), **params).fit(x, y)
    return ForestPredictor.from_estimators(model.estimators_, 1 / model.n_estimators)


def _fit_lightgbm(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    params["min_child_samples"] = min(params["min_child_samples"], max(1, len(y) // 5))
    model = lightgbm.LGBMRegressor(
        random_state=seed,
        n_jobs=get_thread_count(),
        deterministic=True,
        force_col_wise=True,
        verbose=-1,
        **params,
    )
    return LightGbmPredictor(model.fit(x, y).booster_.model_to_string())


def _fit_xgboost(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    import xgboost

    model = xgboost.XGBRegressor(random_state=seed, n_jobs=get_thread_count(), max_bin=64, **params).fit(x, y)
    return XgboostPredictor(model.get_booster().save_raw("json").decode())


def _fit_ridge(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    # Ordinary least squares is underdetermined with more fingerprint bits than molecules.
    return _to_linear_predictor(linear_model.RidgeCV(np.logspace(-2, 5, 8)).fit(x.astype(float), y))


def _fit_linear_svm(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    return _to_linear_predictor(svm.LinearSVR(random_state=seed, **params).fit(x, y))


def _to_linear_predictor(model: Any) -> FeedForwardPredictor:
    return FeedForwardPredictor([model.coef_.reshape(-1, 1)], [np.ravel(model.intercept_)])


def _fit_rbf_svm(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    gamma = params.pop("relative_gamma") / float(x.var(axis=0).sum())
    if len(x) <= _MAX_PRECOMPUTED_KERNEL_ROWS:
        model = svm.SVR(kernel="precomputed", **params).fit(rbf_kernel(x, gamma=gamma), y)
    else:
        model = svm.SVR(gamma=gamma, cache_size=2000, **params).fit(x, y)
    return SupportVectorPredictor(x[model.support_], model.dual_coef_[0], float(model.intercept_[0]), gamma)


def _fit_mlp(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    model = neural_network.MLPRegressor(
        hidden_layer_sizes=[params.pop("width")] * params.pop("layers", 1),
        batch_size=min(64, len(y) // 2),
        early_stopping=len(y) >= 100,
        random_state=seed,
        **params,
    ).fit(x, y.astype(x.dtype))
    return FeedForwardPredictor(model.coefs_, model.intercepts_)


def _fit_knn(x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int) -> Predictor:
    return NearestNeighbourPredictor(x, y, params["n_neighbors"], "distance")


_BOOSTING_SPACE = {
    "n_estimators": HyperparameterRange(400, 50, 1500),
    "learning_rate": HyperparameterRange(0.05, 0.01, 0.3),
}
_COLUMN_FRACTION_RANGE = HyperparameterRange(0.15, 0.03, 0.6)
_EPSILON_RANGE = HyperparameterRange(0.1, 0.01, 0.5)
_MLP_SPACE = {
    "width": HyperparameterRange(128, 16, 512),
    "alpha": HyperparameterRange(0.1, 1e-4, 10.0),
    "learning_rate_init": HyperparameterRange(1e-3, 1e-4, 1e-2),
}
_TREE_SPACE = {"max_depth": HyperparameterRange(6, 2, 10), "max_features": _COLUMN_FRACTION_RANGE}

MODEL_SPECS = {
    "adaboost": ModelSpec(
        _fit_adaboost,
        _TREE_SPACE
        | {
            "n_estimators": HyperparameterRange(60, 20, 300),
            "learning_rate": HyperparameterRange(0.5, 0.02, 2.0),
        },
    ),
    "gbt": ModelSpec(
        _fit_gradient_boosting,
        _BOOSTING_SPACE | _TREE_SPACE | {"subsample": HyperparameterRange(0.7, 0.4, 1.0)},
    ),
    "lightgbm": ModelSpec(
        _fit_lightgbm,
        _BOOSTING_SPACE
        | {
            "num_leaves": HyperparameterRange(31, 7, 127),
            "colsample_bytree": _COLUMN_FRACTION_RANGE,
            "min_child_samples": HyperparameterRange(20, 3, 60),
        },
    ),
    "rf": ModelSpec(
        _fit_random_forest,
        {
            "n_estimators": HyperparameterRange(200, 50, 500),
            "max_features": _COLUMN_FRACTION_RANGE,
            "min_samples_leaf": HyperparameterRange(2, 1, 10),
        },
    ),
    "xgboost": ModelSpec(
        _fit_xgboost,
        _BOOSTING_SPACE
        | {
            "max_depth": HyperparameterRange(6, 2, 10),
            "colsample_bytree": _COLUMN_FRACTION_RANGE,
            "reg_lambda": HyperparameterRange(1.0, 0.1, 100.0),
        },
    ),
    "svm-linear": ModelSpec(
        _fit_linear_svm, {"C": HyperparameterRange(0.01, 1e-4, 1.0), "epsilon": _EPSILON_RANGE}
    ),
    "svm-rbf": ModelSpec(
        _fit_rbf_svm,
        {
            "C": HyperparameterRange(2.0, 0.1, 100.0),
            "relative_gamma": HyperparameterRange(0.7, 0.03, 5.0),
            "epsilon": _EPSILON_RANGE,
        },
    ),
    "mlp": ModelSpec(_fit_mlp, _MLP_SPACE),
    "dnn": ModelSpec(_fit_mlp, _MLP_SPACE | {"layers": HyperparameterRange(3, 2, 6)}),
    "linear": ModelSpec(_fit_ridge, {}),
    "knn": ModelSpec(_fit_knn, {"n_neighbors": HyperparameterRange(7, 1, 40)}),
}
GRAPH_NETWORK_NAMES = ("gcn", "gat")
GRAPH_NETWORK_SPACE = {
    "width": HyperparameterRange(64, 16, 256),
    "layers": HyperparameterRange(4, 2, 6),
    "learning_rate": HyperparameterRange(3e-3, 3e-4, 1e-2),
    "weight_decay": HyperparameterRange(0.01, 1e-4, 0.3),
    "epochs": HyperparameterRange(60, 20, 200),
}
STANDARD_MODEL_NAMES = (*MODEL_SPECS, *GRAPH_NETWORK_NAMES)


def fit_registered_model(
    model_name: str, x: np.ndarray, y: np.ndarray, params: Hyperparameters, seed: int
) -> Predictor:
    with warnings.catch_warnings():
        # A search also samples poor hyperparameters, and the held-out score already penalises those.
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            return MODEL_SPECS[model_name].fit_predictor(x, y, dict(params), seed)
        except (ValueError, lightgbm.basic.LightGBMError) as error:
            raise InputError(f"{model_name} cannot be fitted with {params}: {error}") from error
