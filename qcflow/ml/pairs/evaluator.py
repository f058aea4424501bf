"""The candidate models and baselines of a device table, for nested cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from scipy.sparse import hstack
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qcflow.errors import InputError
from qcflow.ml.evaluation.candidates import CandidateModel, FoldResult, MeanBaselineEvaluator, ModelComparison
from qcflow.ml.model_selection.differential_evolution import FamilySearchCV
from qcflow.ml.model_selection.out_of_fold import cross_predict_estimator
from qcflow.ml.model_selection.schemes import OuterFold, ValidationPlan
from qcflow.ml.models.registry import Hyperparameters
from qcflow.ml.pairs.devices import Devices
from qcflow.ml.pairs.regressor import PAIR_MODEL_NAMES, PairRegressor, build_bit_matrix
from qcflow.ml.training.trainer import LINEAR_BASELINE, MEAN_BASELINE


@dataclass(frozen=True)
class PairEvaluator:
    """Tunes and fits a `PairRegressor`. `fixed_params` are excluded from the search."""

    kind: str
    fixed_params: Hyperparameters
    trial_count: int
    X: pandas.DataFrame

    def tune_regressor(
        self, y: np.ndarray, validation: ValidationPlan, train_indices: np.ndarray
    ) -> PairRegressor:
        space = PairRegressor(self.kind).get_search_space(self.X)
        if unknown_names := self.fixed_params.keys() - space.keys():
            raise InputError(
                f"pair-{self.kind} on these features has no hyperparameter '{min(unknown_names)}'; "
                f"it has {', '.join(space)}"
            )
        tunable_space = {name: bounds for name, bounds in space.items() if name not in self.fixed_params}
        estimator = PairRegressor(self.kind, **self.fixed_params)
        train_plan = validation[train_indices]
        search = FamilySearchCV(
            estimator, tunable_space, train_plan.scheme, self.trial_count, train_plan.seed
        )
        return search.fit(
            self.X.iloc[train_indices],
            y[train_indices],
            list(train_plan.families),
            list(train_plan.replicate_keys),
        ).best_estimator_

    def predict_outer_fold(
        self, y: np.ndarray, validation: ValidationPlan, outer_fold: OuterFold
    ) -> FoldResult:
        regressor = self.tune_regressor(y[:, 0], validation, outer_fold.train_indices)
        predict_test_sets = regressor.make_out_of_fold_predictor(self.X, y[:, 0], outer_fold.test_sets)
        return predict_test_sets({})[outer_fold.test_indices, None], regressor.hyperparameters


@dataclass(frozen=True)
class FixedEstimatorEvaluator:
    estimator: Any
    X: np.ndarray

    def predict_outer_fold(
        self, y: np.ndarray, validation: ValidationPlan, outer_fold: OuterFold
    ) -> FoldResult:
        y_pred = cross_predict_estimator(self.estimator, self.X, y[:, 0], outer_fold.test_sets)
        return y_pred[outer_fold.test_indices, None], {}


def build_device_comparison(
    devices: Devices,
    model_names: Sequence[str],
    feature_sets: Sequence[str],
    fixed_params: Hyperparameters,
    trial_count: int,
) -> ModelComparison:
    if unknown_names := set(model_names) - set(PAIR_MODEL_NAMES):
        raise InputError(
            f"a device table takes the models {', '.join(PAIR_MODEL_NAMES)}, not '{min(unknown_names)}'"
        )
    candidates = [
        CandidateModel(
            model_name,
            feature_set,
            PairEvaluator(kind, fixed_params, trial_count, devices.X(feature_set)),
            PairRegressor(kind).has_closed_form,
        )
        for model_name in model_names
        for kind in [model_name.removeprefix("pair-")]
        for feature_set in feature_sets
    ]
    if devices.methods:
        linear_evaluator = FixedEstimatorEvaluator(
            make_pipeline(StandardScaler(), LinearRegression()), devices.X().to_numpy(float)
        )
        candidates.append(
            CandidateModel(LINEAR_BASELINE, "physical", linear_evaluator, allows_unlimited_folds=True)
        )
    else:
        bit_matrix = hstack([build_bit_matrix(list(column)) for _, column in devices.X().items()]).toarray()
        ridge_evaluator = FixedEstimatorEvaluator(RidgeCV(np.logspace(-2, 4, 13)), bit_matrix)
        candidates.append(CandidateModel(LINEAR_BASELINE, "fingerprints", ridge_evaluator))
    candidates.append(CandidateModel(MEAN_BASELINE, "", MeanBaselineEvaluator(), allows_unlimited_folds=True))
    rows = devices.rows[["family", "unit"]].assign(id=[f"line:{line}" for line in devices.rows["line"]])
    return ModelComparison(rows, devices.y[:, None], [devices.target], candidates, devices.format_summary())
