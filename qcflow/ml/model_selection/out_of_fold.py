"""Out-of-fold predictions: each test set is predicted by a fit on all other rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from qcflow.ml.data.splits import make_complement_split


class Fold(NamedTuple):
    """The index of a test set in its sequence, and the sorted row indices of its split."""

    fold_index: int
    train_indices: np.ndarray
    test_indices: np.ndarray


def make_complement_folds(test_sets: Sequence[np.ndarray], row_count: int) -> list[Fold]:
    """Return one fold for each test set, with all other rows as its training set."""
    return [
        Fold(fold_index, *make_complement_split(test_indices, row_count))
        for fold_index, test_indices in enumerate(test_sets)
    ]


def predict_out_of_fold(
    predict_fold: Callable[[Fold], np.ndarray], test_sets: Sequence[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    """Collect the predictions for each test set from a fit on its complement.

    Parameters
    ----------
    predict_fold
        Fits on `fold.train_indices`, and returns one row for each of `fold.test_indices`.
    test_sets
        Disjoint arrays of row indices.
    shape
        Shape of the labels: (rows,) or (rows, targets).

    Returns
    -------
    numpy.ndarray
        Predictions of that shape, with NaN in the rows that are in no test set.
    """
    predictions = np.full(shape, np.nan)
    for fold in make_complement_folds(test_sets, shape[0]):
        predictions[fold.test_indices] = predict_fold(fold)
    return predictions


def cross_predict_estimator(
    estimator: Any, X: Any, y: np.ndarray, test_sets: Sequence[np.ndarray]
) -> np.ndarray:
    """Run `predict_out_of_fold` with a scikit-learn estimator, which is cloned for each fold."""

    def predict_fold(fold: Fold) -> np.ndarray:
        fitted_estimator = clone(estimator).fit(_safe_indexing(X, fold.train_indices), y[fold.train_indices])
        return fitted_estimator.predict(_safe_indexing(X, fold.test_indices))

    return predict_out_of_fold(predict_fold, test_sets, y.shape)
