"""Bayesian hyperparameter search with Optuna, under 5-fold cross-validation or a `Scheme`."""

from dataclasses import dataclass, replace

import numpy as np

from qcflow.errors import InputError
from qcflow.ml.data.splits import make_kfold_splits, sample_rows_by_key
from qcflow.ml.features.table import FeatureTable
from qcflow.ml.model_selection.out_of_fold import Fold, make_complement_folds, predict_out_of_fold
from qcflow.ml.model_selection.schemes import ValidationPlan
from qcflow.ml.models.config import ModelConfig
from qcflow.ml.utils.metrics import compute_mean_rmse
from qcflow.utils.progress import ProgressDisplay

DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class Search:
    """The budget of a hyperparameter search for a model of molecules.

    Parameters
    ----------
    trials
        Number of hyperparameter settings to evaluate; 0 keeps the defaults.
    molecules
        Maximum number of molecules, sampled from the training rows, to evaluate them on; at least 10.

    Raises
    ------
    InputError
        If either value is below its minimum.
    """

    trials: int = 20
    molecules: int = 4000

    def __post_init__(self) -> None:
        if self.trials < 0 or self.molecules < 2 * DEFAULT_FOLD_COUNT:
            raise InputError(
                f"tuning needs trials >= 0 and molecules >= {2 * DEFAULT_FOLD_COUNT}, "
                f"not trials={self.trials} and molecules={self.molecules}"
            )


def tune_hyperparameters(
    model_config: ModelConfig,
    features: FeatureTable,
    y: np.ndarray,
    keys: np.ndarray | ValidationPlan,
    search: Search,
    quiet: bool = True,
) -> ModelConfig:
    """Return `model_config` with the hyperparameters that minimise the mean RMSE over the targets.

    Those in `model_config.params` stay fixed. `keys` is either the split key of each row, for 5-fold
    cross-validation that keeps equal keys together, or a `ValidationPlan` that defines the folds.
    """
    search_space = {
        name: bounds for name, bounds in model_config.search_space.items() if name not in model_config.params
    }
    if not search_space or not search.trials:
        return model_config
    import optuna

    sample_indices = sample_rows_by_key(features.smiles, search.molecules, model_config.seed)
    features = features[sample_indices]
    y = y[sample_indices]
    if isinstance(keys, ValidationPlan):
        test_sets = keys[sample_indices].make_inner_test_sets()
        weights = keys[sample_indices].sample_weights
    else:
        splits = make_kfold_splits(keys[sample_indices], DEFAULT_FOLD_COUNT, model_config.seed)
        test_sets = [test_indices for _, test_indices in splits]
        weights = np.ones(len(y))
    scalers = [
        model_config.fit_scaler(features[fold.train_indices])
        for fold in make_complement_folds(test_sets, len(y))
    ]
    test_indices = np.concatenate(test_sets)

    def evaluate_trial(trial: optuna.Trial) -> float:
        trial_params = {
            name: trial.suggest_int(name, int(bounds.low), int(bounds.high), log=True)
            if isinstance(bounds.default, int)
            else trial.suggest_float(name, bounds.low, bounds.high, log=True)
            for name, bounds in search_space.items()
        }
        trial_config = replace(model_config, params=model_config.params | trial_params)

        def predict_fold(fold: Fold) -> np.ndarray:
            fitted_model = trial_config.fit_model(
                features[fold.train_indices], y[fold.train_indices], scalers[fold.fold_index]
            )
            return fitted_model.predict_with_disagreement(features[fold.test_indices])[0]

        y_pred = predict_out_of_fold(predict_fold, test_sets, y.shape)
        return compute_mean_rmse(y[test_indices], y_pred[test_indices], weights[test_indices])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        seed=model_config.seed, n_startup_trials=min(10, 1 + search.trials // 3)
    )
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({name: bounds.default for name, bounds in search_space.items()})
    with ProgressDisplay(quiet).track_count("Tuning", search.trials) as advance_progress:
        study.optimize(evaluate_trial, search.trials, callbacks=[lambda *_: advance_progress(1)])
    return replace(model_config, params=model_config.params | study.best_params)
