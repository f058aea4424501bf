"""The model configuration (model, features, hyperparameters), and the fitted standard models."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from qcflow.errors import InputError
from qcflow.ml.features.blocks import parse_feature_set
from qcflow.ml.features.table import FeatureTable, list_block_columns
from qcflow.ml.models.ensemble import fit_ensemble
from qcflow.ml.models.predictors import Predictor
from qcflow.ml.models.registry import (
    GRAPH_NETWORK_NAMES,
    GRAPH_NETWORK_SPACE,
    MODEL_SPECS,
    STANDARD_MODEL_NAMES,
    HyperparameterRange,
    Hyperparameters,
    fit_registered_model,
)
from qcflow.ml.models.scaling import FeatureScaler
from qcflow.ml.models.serialization import serializable
from qcflow.ml.utils.extras import require_extra

MODEL_NAMES = ("default", *STANDARD_MODEL_NAMES)
_DEFAULT_MAX_CORRELATION = 0.8
_MIN_LABEL_COUNT = 5


class FittedModel(Protocol):
    def predict_with_disagreement(self, features: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and the disagreement between submodels, each (molecules, targets)."""


@serializable(
    "Tabular", fields={"inputs": "scaler", "predictors": "predictors", "centre": "centre", "scale": "scale"}
)
@dataclass(frozen=True)
class TabularModel:
    """One predictor for each standardised target."""

    scaler: FeatureScaler
    predictors: list[Predictor]
    centre: np.ndarray
    scale: np.ndarray

    def predict_with_disagreement(self, features: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
        x = self.scaler.transform(features)
        z = np.column_stack([predictor.predict(x) for predictor in self.predictors])
        return z * self.scale + self.centre, np.zeros(z.shape)


@serializable(
    "GraphNetwork",
    fields={
        "kind": "architecture",
        "params": "params",
        "weights": "weights",
        "centre": "centre",
        "scale": "scale",
    },
)
@dataclass(frozen=True)
class GraphNetworkModel:
    architecture: str
    params: Hyperparameters
    weights: dict[str, np.ndarray]
    centre: np.ndarray
    scale: np.ndarray

    def predict_with_disagreement(self, features: FeatureTable) -> tuple[np.ndarray, np.ndarray]:
        require_extra("gnn", f"the model {self.architecture}")
        from qcflow.ml.models.networks import apply_network

        z = apply_network(
            self.architecture, self.params, self.weights, len(self.centre), list(features.smiles)
        )
        return z * self.scale + self.centre, np.zeros(z.shape)


@serializable(
    "Learner",
    fields={
        "model": "model",
        "features": "features",
        "params": "params",
        "correlation": "correlation",
        "seed": "seed",
    },
)
@dataclass(frozen=True)
class ModelConfig:
    """The specification of a fit. If `features` or `correlation` is None, the model's default applies."""

    model: str = "default"
    features: str | None = None
    params: Hyperparameters = field(default_factory=dict)
    correlation: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.model not in MODEL_NAMES:
            raise InputError(f"unknown model '{self.model}'; choose from {', '.join(MODEL_NAMES)}")
        if self.model in GRAPH_NETWORK_NAMES:
            require_extra("gnn", f"the model {self.model}")
            if self.features:
                raise InputError(f"the model {self.model} uses the molecular graph, and takes no features")
        if unknown_names := self.params.keys() - self.search_space.keys():
            hint = f"it has {', '.join(self.search_space)}" if self.search_space else "it has none to set"
            raise InputError(f"the model {self.model} has no hyperparameter '{min(unknown_names)}'; {hint}")
        for name, value in self.params.items():
            is_integer = isinstance(self.search_space[name].default, int)
            if not 0 < value < np.inf or (is_integer and value != int(value)):
                expected_type = "an integer" if is_integer else "a number"
                raise InputError(f"{name} must be {expected_type} above 0, not {value}")
        if self.correlation is not None and not (self.model in MODEL_SPECS and 0 < self.correlation <= 1):
            raise InputError(
                f"correlation must be above 0 and at most 1, and applies only to {', '.join(MODEL_SPECS)}; "
                f"got {self.correlation} for the model {self.model}"
            )
        _ = self.blocks  # validates `features`

    @property
    def feature_set(self) -> str:
        default_feature_set = (
            "graph" if self.model in GRAPH_NETWORK_NAMES else "default" if self.model == "default" else "2.5"
        )
        return self.features or default_feature_set

    @property
    def blocks(self) -> tuple[str, ...]:
        """The feature blocks from which the model's input columns are selected."""
        return () if self.model in GRAPH_NETWORK_NAMES else parse_feature_set(self.feature_set)

    @property
    def required_blocks(self) -> tuple[str, ...]:
        return (*self.blocks, "environments") if self.model == "default" else self.blocks

    @property
    def search_space(self) -> dict[str, HyperparameterRange]:
        if self.model in MODEL_SPECS:
            return MODEL_SPECS[self.model].search_space
        return GRAPH_NETWORK_SPACE if self.model in GRAPH_NETWORK_NAMES else {}

    @property
    def hyperparameters(self) -> Hyperparameters:
        """All hyperparameters: `params`, completed with the defaults."""
        defaults = {name: bounds.default for name, bounds in self.search_space.items()}
        return {name: type(default)(self.params.get(name, default)) for name, default in defaults.items()}

    def fit_scaler(self, features: FeatureTable) -> FeatureScaler | None:
        """Fit the scaler of a tabular model. No hyperparameter affects it, so a search fits it once."""
        if self.model not in MODEL_SPECS:
            return None
        default_correlation = 1.0 if self.feature_set == "1.1" else _DEFAULT_MAX_CORRELATION
        return FeatureScaler.from_features(
            features, list_block_columns(self.blocks), self.correlation or default_correlation
        )

    def fit_model(
        self, features: FeatureTable, y: np.ndarray, scaler: FeatureScaler | None = None
    ) -> FittedModel:
        """Fit the model. `y` has shape (molecules, targets), with NaN for a missing label."""
        is_labelled = np.isfinite(y)
        if (label_count := is_labelled.sum(axis=0).min()) < _MIN_LABEL_COUNT:
            raise InputError(
                f"a training set has only {label_count} labels of one target; "
                f"at least {_MIN_LABEL_COUNT} are needed"
            )
        if self.model == "default":
            return fit_ensemble(features, self.blocks, y, self.seed)
        centre = np.nanmean(y, axis=0)
        scale = np.maximum(np.nanstd(y, axis=0), 1e-300)
        z = (y - centre) / scale
        if scaler := scaler or self.fit_scaler(features):
            x = scaler.transform(features)
            predictors = [
                fit_registered_model(self.model, x[mask], column[mask], self.hyperparameters, self.seed)
                for column, mask in zip(z.T, is_labelled.T, strict=True)
            ]
            return TabularModel(scaler, predictors, centre, scale)
        from qcflow.ml.models.networks import fit_network

        weights = fit_network(self.model, list(features.smiles), z, self.hyperparameters, self.seed)
        return GraphNetworkModel(self.model, self.hyperparameters, weights, centre, scale)
