"""Feature selection by pairwise correlation."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import validate_data


class CorrelationFilter(SelectorMixin, BaseEstimator):
    """Feature selector that drops constant columns and one of each strongly correlated pair.

    Columns are scanned from left to right. A column is dropped if it is constant, or if its |Pearson r|
    with an earlier selected column exceeds `threshold`. `transform`, `fit_transform` and `get_support`
    come from scikit-learn's `SelectorMixin`.

    Parameters
    ----------
    threshold : float, default 0.8
        The largest |Pearson r| allowed between two selected columns. At 1 or above, only constant
        columns are dropped.

    Attributes
    ----------
    support_ : ndarray of bool, shape (n_features,)
        The mask of selected columns, set by `fit`.
    """

    def __init__(self, threshold: float = 0.8) -> None:
        self.threshold = threshold

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Select the columns of `X`.

        Parameters
        ----------
        X : array-like, shape (n_samples, n_features)
            The feature matrix, with finite values.
        y : object, optional
            Ignored.

        Returns
        -------
        CorrelationFilter
            This selector, fitted.
        """
        values = validate_data(self, X, dtype=[np.float32, np.float64])
        self.support_ = np.ptp(values, axis=0) > 0
        if self.threshold < 1:
            nonconstant_indices = np.flatnonzero(self.support_)
            unit_columns = values[:, nonconstant_indices]
            unit_columns -= unit_columns.mean(axis=0, dtype=float)
            unit_columns /= np.linalg.norm(unit_columns, axis=0)
            is_correlated = np.abs(unit_columns.T @ unit_columns) > self.threshold
            for index, column in enumerate(nonconstant_indices):
                if self.support_[column]:
                    self.support_[nonconstant_indices[index + 1 :][is_correlated[index, index + 1 :]]] = False
        return self

    def _get_support_mask(self) -> np.ndarray:
        return self.support_
