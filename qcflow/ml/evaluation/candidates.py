"""The common interface of models and baselines in nested cross-validation."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas

from qcflow.ml.data.dataset import Dataset, require_labels
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.model_selection.optuna_search import Search, tune_hyperparameters
from qcflow.ml.model_selection.out_of_fold import Fold, predict_out_of_fold
from qcflow.ml.model_selection.schemes import OuterFold, ValidationPlan
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.models.registry import Hyperparameters
from qcflow.ml.training.trainer import (
    LINEAR_BASELINE,
    MEAN_BASELINE,
    MIN_MOLECULE_COUNT,
    make_linear_baseline,
)

# The predictions for `OuterFold.test_indices`, shape (n_test_rows, n_targets), and the hyperparameters used.
FoldResult = tuple[np.ndarray, Hyperparameters]


class FoldEvaluator(Protocol):
    def predict_outer_fold(
        self, y: np.ndarray, validation: ValidationPlan, outer_fold: OuterFold
    ) -> FoldResult:
        """Tune on `outer_fold.train_indices`, then predict each test set from a fit on all other rows."""


@dataclass(frozen=True)
class CandidateModel:
    """A model with a feature set.

    With `allows_unlimited_folds`, a test set is cheap to predict, so `Scheme.folds` does not limit their
    number.
    """

    model_name: str
    feature_set: str
    evaluator: FoldEvaluator
    allows_unlimited_folds: bool = False


@dataclass(frozen=True)
class ModelComparison:
    """Labelled rows and the candidates to score on them.

    `rows` has the columns `id`, `family` and `unit` (the replicate key). `y` has shape (n_rows, n_targets).
    """

    rows: pandas.DataFrame
    y: np.ndarray
    targets: list[str]
    candidates: list[CandidateModel]
    summary: str


@dataclass(frozen=True)
class MoleculeEvaluator:
    model_config: ModelConfig
    search: Search
    features: FeatureTable

    def predict_outer_fold(
        self, y: np.ndarray, validation: ValidationPlan, outer_fold: OuterFold
    ) -> FoldResult:
        features = self.features
        train_indices = outer_fold.train_indices
        tuned_config = tune_hyperparameters(
            self.model_config,
            features[train_indices],
            y[train_indices],
            validation[train_indices],
            self.search,
        )

        def predict_fold(fold: Fold) -> np.ndarray:
            fitted_model = tuned_config.fit_model(features[fold.train_indices], y[fold.train_indices])
            return fitted_model.predict_with_disagreement(features[fold.test_indices])[0]

        y_pred = predict_out_of_fold(predict_fold, outer_fold.test_sets, y.shape)
        return y_pred[outer_fold.test_indices], tuned_config.hyperparameters


@dataclass(frozen=True)
class MeanBaselineEvaluator:
    def predict_outer_fold(
        self, y: np.ndarray, validation: ValidationPlan, outer_fold: OuterFold
    ) -> FoldResult:
        means = [
            np.nanmean(np.delete(y, test_indices, axis=0), axis=0) for test_indices in outer_fold.test_sets
        ]
        return np.repeat(means, [len(test_indices) for test_indices in outer_fold.test_sets], axis=0), {}


def build_molecule_comparison(
    dataset: Dataset,
    model_configs: Sequence[ModelConfig],
    search: Search,
    executor: Executor | None,
    quiet: bool,
) -> ModelComparison:
    named_configs = [(model_config.model, model_config) for model_config in model_configs]
    named_configs.append((LINEAR_BASELINE, make_linear_baseline(model_configs[0])))
    require_labels(dataset, MIN_MOLECULE_COUNT)
    blocks = sorted({block for _, model_config in named_configs for block in model_config.required_blocks})
    dataset, feature_table = dataset.featurize_rows(blocks, executor, quiet)
    require_labels(dataset, MIN_MOLECULE_COUNT)
    candidates = [
        CandidateModel(name, config.feature_set, MoleculeEvaluator(config, search, feature_table))
        for name, config in named_configs
    ]
    candidates.append(CandidateModel(MEAN_BASELINE, "", MeanBaselineEvaluator()))
    ids = [row_id or smiles for row_id, smiles in zip(dataset.rows["id"], dataset.smiles, strict=True)]
    rows = pandas.DataFrame({"id": ids, "family": dataset.families, "unit": dataset.smiles})
    return ModelComparison(rows, dataset.y, dataset.targets, candidates, dataset.format_summary())
