"""scikit-learn estimators that take SMILES, for `Pipeline`, `cross_val_score` and the searches."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from qcflow.errors import InputError
from qcflow.ml.features.blocks import parse_feature_set
from qcflow.ml.features.compute import canonicalize_smiles_column, compute_features
from qcflow.ml.features.table import FeatureTable, list_block_columns
from qcflow.ml.model_selection.optuna_search import Search, tune_hyperparameters
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.models.registry import Hyperparameters


class Featuriser(TransformerMixin, BaseEstimator):
    """A stateless transformer from SMILES to the columns of a feature set.

    Parameters
    ----------
    features
        Name of a feature set, or feature block names joined by `+`.
    """

    def __init__(self, features: str = "default") -> None:
        self.features = features

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Do nothing, as the transformer has no fitted state.

        Parameters
        ----------
        X, y
            Ignored.

        Returns
        -------
        Featuriser
            This instance.
        """
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Compute the features of molecules.

        Parameters
        ----------
        X
            SMILES, shape (n_molecules,) or (n_molecules, 1).

        Returns
        -------
        numpy.ndarray
            Shape (n_molecules, n_features), with NaN for an undefined descriptor.

        Raises
        ------
        InputError
            If a SMILES is invalid, or its features cannot be computed.
        """
        blocks = parse_feature_set(self.features)
        return _featurize_smiles(X, blocks).to_dense_matrix(list_block_columns(blocks))

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the column names of the result of `transform`.

        Parameters
        ----------
        input_features
            Ignored.

        Returns
        -------
        numpy.ndarray
            Names, shape (n_features,).
        """
        return np.array(list_block_columns(parse_feature_set(self.features)), object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


class MoleculeRegressor(RegressorMixin, BaseEstimator):
    """A regressor on SMILES that combines features, correlation filter, scaler and model.

    Parameters
    ----------
    model
        Model name.
    features
        Feature set; None selects the model's default.
    params
        Fixed hyperparameters. A scikit-learn search addresses the hyperparameter NAME as `params__NAME`.
    correlation
        Of two features whose |Pearson r| exceeds this, the later is dropped; 1 keeps all. None selects the
        default for the model and feature set.
    trials
        Number of Optuna trials with which `fit` tunes the other hyperparameters; 0 disables tuning.
    seed
        Seed of the tuning and the model.

    Attributes
    ----------
    model_config_
        The model's configuration, with the tuned hyperparameters.
    fitted_model_
        The fitted model.
    target_shape_
        `y.shape[1:]` of the last `fit`.
    """

    def __init__(
        self,
        model: str = "default",
        features: str | None = None,
        params: Hyperparameters | None = None,
        correlation: float | None = None,
        trials: int = 0,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.features = features
        self.params = params
        self.correlation = correlation
        self.trials = trials
        self.seed = seed

    def set_params(self, **params: Any) -> Self:
        """Set constructor parameters or single hyperparameters.

        Parameters
        ----------
        **params
            Constructor parameters by name, and entries of `params` as `params__NAME`.

        Returns
        -------
        MoleculeRegressor
            This instance.
        """
        nested_params = {name: params.pop(name) for name in list(params) if name.startswith("params__")}
        super().set_params(**params)
        if nested_params:
            self.params = (self.params or {}) | {
                name.partition("__")[2]: nested_params[name] for name in nested_params
            }
        return self

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Tune the hyperparameters if `trials` is not 0, and fit the model.

        Parameters
        ----------
        X
            SMILES, shape (n_molecules,) or (n_molecules, 1).
        y
            Labels, shape (n_molecules,) or (n_molecules, n_targets), with NaN for a missing label.

        Returns
        -------
        MoleculeRegressor
            This instance.

        Raises
        ------
        InputError
            If a SMILES is invalid, or `y` has the wrong shape or an infinite value.
        """
        model_config = ModelConfig(self.model, self.features, self.params or {}, self.correlation, self.seed)
        features = _featurize_smiles(X, model_config.required_blocks)
        labels = np.asarray(y, float)
        if labels.ndim not in (1, 2) or len(labels) != len(features) or np.isinf(labels).any():
            raise InputError(
                f"y must have a finite number or NaN for each of the {len(features)} molecules; "
                f"it has shape {labels.shape} and {np.isinf(labels).sum()} infinite values"
            )
        self.target_shape_ = labels.shape[1:]
        labels = labels.reshape(len(labels), -1)
        self.model_config_ = tune_hyperparameters(
            model_config, features, labels, features.smiles, Search(self.trials)
        )
        self.fitted_model_ = self.model_config_.fit_model(features, labels)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets of molecules.

        Parameters
        ----------
        X
            SMILES, shape (n_molecules,) or (n_molecules, 1).

        Returns
        -------
        numpy.ndarray
            Predictions in the units of `y`, shape (n_molecules, *target_shape_).

        Raises
        ------
        InputError
            If a SMILES is invalid, or its features cannot be computed.
        """
        check_is_fitted(self)
        values, _ = self.fitted_model_.predict_with_disagreement(
            _featurize_smiles(X, self.model_config_.required_blocks)
        )
        return values.reshape(-1, *self.target_shape_)


def _featurize_smiles(smiles: ArrayLike, blocks: tuple[str, ...]) -> FeatureTable:
    features = compute_features(canonicalize_smiles_column(smiles), blocks)
    for row_index in np.flatnonzero(features.errors != ""):
        raise InputError(f"molecule {row_index} ({features.smiles[row_index]}): {features.errors[row_index]}")
    return features
