"""Hyperparameter search by differential evolution, for any scikit-learn estimator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import differential_evolution
from scipy.stats import qmc
from sklearn.base import BaseEstimator, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted

from qcflow.errors import InputError
from qcflow.ml.model_selection.out_of_fold import cross_predict_estimator
from qcflow.ml.model_selection.schemes import LOGO_EXTRAPOLATION, Scheme, ValidationPlan, to_group_keys
from qcflow.ml.models.registry import Hyperparameters
from qcflow.ml.utils.metrics import compute_mean_rmse

SearchSpace = Mapping[str, tuple[float, float]]

DEFAULT_TRIAL_COUNT = 300
# The objective is very flat near its minimum, so SciPy's default tolerance of 1% would stop too early.
_CONVERGENCE_TOLERANCE = 1e-4
_MIN_POPULATION_SIZE = 5
_MAX_POPULATION_SIZE = 40
_TARGET_GENERATION_COUNT = 30


def run_differential_evolution(
    objective: Callable[[Hyperparameters], float],
    space: SearchSpace,
    trial_count: int,
    seed: int,
    initial_params: Hyperparameters,
) -> Hyperparameters:
    """Minimise `objective` within `space`, on a log scale, in at most about `trial_count` evaluations.

    A hyperparameter is an integer if both of its bounds are. One member of the population starts at
    `initial_params`, because a small population can miss their basin in a range of many decades.
    """
    for name, (low, high) in space.items():
        if not 0 < low <= high < np.inf:
            raise InputError(f"the bounds of {name} must satisfy 0 < low <= high < inf, not ({low}, {high})")

    def decode_params(log_params: np.ndarray) -> Hyperparameters:
        return {
            name: round(value) if isinstance(low, int) and isinstance(high, int) else value
            for (name, (low, high)), value in zip(space.items(), np.exp(log_params).tolist(), strict=True)
        }

    bounds = np.log(list(space.values()))
    population_size = int(
        np.clip(trial_count // _TARGET_GENERATION_COUNT, _MIN_POPULATION_SIZE, _MAX_POPULATION_SIZE)
    )
    population = qmc.LatinHypercube(len(space), seed=seed).random(population_size)
    population = bounds[:, 0] + population * np.ptp(bounds, axis=1)
    for column, (name, (low, high)) in enumerate(space.items()):
        if isinstance(initial_params.get(name), int | float):
            population[0, column] = np.log(np.clip(initial_params[name], low, high))
    result = differential_evolution(
        lambda log_params: np.nan_to_num(objective(decode_params(log_params)), nan=np.inf),
        bounds,
        init=population,
        maxiter=max(trial_count // population_size - 1, 0),
        tol=_CONVERGENCE_TOLERANCE,
        polish=False,
        seed=seed,
    )
    return decode_params(result.x)


class FamilySearchCV(MetaEstimatorMixin, RegressorMixin, BaseEstimator):
    """Hyperparameter search that minimises the cross-validated RMSE by differential evolution.

    To score the tuned estimator, nest the search in `LeaveOneFamilyOut`.

    Parameters
    ----------
    estimator
        A scikit-learn regressor. It is cloned, not modified.
    space
        The (low, high) bounds of each hyperparameter, both above 0, searched on a log scale. A hyperparameter
        is an integer if both of its bounds are.
    scheme
        A `Scheme` or its name. LOGO holds out each family in turn, and the LOO schemes each row.
    trials
        Approximate maximum number of hyperparameter settings to evaluate; 0 skips the search.
    seed
        Seed of the search and of the folds.

    Attributes
    ----------
    best_params_
        The best hyperparameters; empty if the search was skipped.
    best_score_
        The negative RMSE at `best_params_`, in the unit of `y`; NaN if the search was skipped. The search
        makes it optimistic.
    best_estimator_
        A clone of `estimator` with `best_params_`, fitted on all rows.
    """

    __metadata_request__fit = {"groups": True}  # noqa: RUF012 (scikit-learn's convention)

    def __init__(
        self,
        estimator: Any,
        space: SearchSpace,
        scheme: Scheme | str = "logo",
        trials: int = DEFAULT_TRIAL_COUNT,
        seed: int = 0,
    ) -> None:
        self.estimator = estimator
        self.space = space
        self.scheme = scheme
        self.trials = trials
        self.seed = seed

    def fit(
        self, X: Any, y: ArrayLike, groups: Sequence[Any] | None = None, repeats: Sequence[Any] | None = None
    ) -> Self:
        """Search for the best hyperparameters, then fit the estimator on all rows.

        Parameters
        ----------
        X
            Input of `estimator`, with n_rows rows.
        y
            Labels, shape (n_rows,).
        groups
            Family of each row, shape (n_rows,); '', None or NaN means no family. Required under LOGO.
        repeats
            Replicate key of each row, shape (n_rows,). Under the LOO schemes, rows with equal keys are held
            out together.

        Returns
        -------
        FamilySearchCV
            This instance.

        Raises
        ------
        InputError
            If `trials` or `space` is invalid, there are too few families, or no trial gives a stable fit.
        """
        check_consistent_length(X, y, groups, repeats)
        labels = np.asarray(y, float)
        scheme = Scheme.from_name(self.scheme)
        self.best_params_: Hyperparameters = {}
        self.best_score_ = np.nan
        if self.trials < 0:
            raise InputError(f"trials must be at least 0, not {self.trials}")
        if self.space and self.trials:
            needs_families = groups is not None or scheme.name == LOGO_EXTRAPOLATION
            families = to_group_keys(groups if needs_families else [""] * len(labels))
            replicate_keys = to_group_keys(range(len(labels)) if repeats is None else repeats)
            objective = self._build_objective(
                X, labels, ValidationPlan(scheme, families, replicate_keys, self.seed)
            )
            self.best_params_ = run_differential_evolution(
                objective, self.space, self.trials, self.seed, self.estimator.get_params()
            )
            self.best_score_ = -objective(self.best_params_)
            if not np.isfinite(self.best_score_):
                raise InputError(
                    f"none of the {self.trials} trials gave a stable fit; allow more trials or a larger alpha"
                )
        self.best_estimator_ = clone(self.estimator).set_params(**self.best_params_).fit(X, labels)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict with `best_estimator_`.

        Parameters
        ----------
        X
            Input of `estimator`, with n_rows rows.

        Returns
        -------
        numpy.ndarray
            Predictions in the unit of `y`, shape (n_rows,).
        """
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    def _build_objective(
        self, X: Any, y: np.ndarray, validation: ValidationPlan
    ) -> Callable[[Hyperparameters], float]:
        test_sets = validation.make_inner_test_sets(getattr(self.estimator, "has_closed_form", False))
        weights = validation.sample_weights
        estimator = clone(self.estimator)
        # An estimator may provide out-of-fold predictions faster than by refitting on `X`.
        fast_predictor = (
            estimator.fit(X, y).make_out_of_fold_predictor(X, y, test_sets, stable_only=True)
            if hasattr(estimator, "make_out_of_fold_predictor")
            else None
        )
        test_indices = np.concatenate(test_sets)

        def compute_rmse(params: Hyperparameters) -> float:
            y_pred = (
                fast_predictor(params)
                if fast_predictor
                else cross_predict_estimator(estimator.set_params(**params), X, y, test_sets)
            )
            return compute_mean_rmse(y[test_indices], y_pred[test_indices], weights[test_indices])

        return compute_rmse
