"""Kernel ridge, SVR and k-NN on weighted distances between descriptors, donors and acceptors."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, Self

import numpy as np
import pandas
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.utils.validation import check_is_fitted

from qcflow.errors import InputError
from qcflow.ml.features.molecule import FINGERPRINT_BIT_COUNT, MoleculeFeatureBuilder
from qcflow.ml.features.table import stack_vectors
from qcflow.ml.model_selection.out_of_fold import Fold, predict_out_of_fold
from qcflow.ml.models.registry import Hyperparameters
from qcflow.molecules.identity import canonicalize_smiles

SIDES = ("donor", "acceptor")
_SEARCH_SPACE_BY_KIND: dict[str, dict[str, tuple[float, float]]] = {
    "ridge": {"alpha": (1e-5, 10.0)},
    "svr": {"C": (0.1, 100.0), "epsilon": (0.01, 2.0)},
    "knn": {"n_neighbors": (1, 20)},
}
PAIR_MODEL_NAMES = tuple(f"pair-{kind}" for kind in _SEARCH_SPACE_BY_KIND)

DistanceMatrices = dict[str, np.ndarray]  # keyed by the name of the weight, such as `gamma_donor`


class PairRegressor(RegressorMixin, BaseEstimator):
    """Kernel ridge, SVR or k-NN regression on weighted distances between donor/acceptor pairs.

    In X, the optional columns `donor` and `acceptor` hold SMILES, or the indices of a fingerprint's set bits
    separated by spaces; their distance d is one minus the Tanimoto similarity. All other columns are
    descriptors, and their d is the Euclidean distance between z-scores.

    Parameters
    ----------
    kind
        `ridge` or `svr`, on the kernel exp(−Σ γ d²), or `knn`, on the distance Σ γ d.
    gamma_descriptors, gamma_donor, gamma_acceptor
        The weight γ of each distance; at least 0.
    alpha
        Regularisation strength of `ridge`, which has no intercept.
    C, epsilon
        Penalty and tube half-width of `svr`; `epsilon` is in the unit of `y`.
    n_neighbors
        Number of neighbours of `knn`, which are weighted by inverse distance.
    standardise
        Whether to convert the descriptors to z-scores.

    Attributes
    ----------
    X_, y_
        The training data.
    descriptors_
        Names of the descriptor columns.
    scaler_
        The fitted `StandardScaler`; None without descriptors.
    estimator_
        The dual coefficients of `ridge`, shape (n_rows,), or the fitted scikit-learn estimator.
    """

    def __init__(
        self,
        kind: str = "ridge",
        gamma_descriptors: float = 0.01,
        gamma_donor: float = 1.0,
        gamma_acceptor: float = 1.0,
        alpha: float = 1.0,
        C: float = 1.0,
        epsilon: float = 0.1,
        n_neighbors: int = 3,
        standardise: bool = True,
    ) -> None:
        self.kind = kind
        self.gamma_descriptors = gamma_descriptors
        self.gamma_donor = gamma_donor
        self.gamma_acceptor = gamma_acceptor
        self.alpha = alpha
        self.C = C
        self.epsilon = epsilon
        self.n_neighbors = n_neighbors
        self.standardise = standardise

    @property
    def has_closed_form(self) -> bool:
        """Whether out-of-fold predictions need no fit per fold."""
        return self.kind != "svr"

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The values of the hyperparameters that apply to `kind` and to the columns of the last `fit`."""
        return {name: getattr(self, name) for name in self.get_search_space(self.X_)}

    def get_search_space(self, X: Any) -> dict[str, tuple[float, float]]:
        """Return the hyperparameters that apply to `kind` and to the columns of `X`.

        Parameters
        ----------
        X
            A table with the columns that `fit` will receive.

        Returns
        -------
        dict
            The default (low, high) bounds of each hyperparameter, as `FamilySearchCV` takes them.

        Raises
        ------
        InputError
            If `kind` is unknown.
        """
        if self.kind not in _SEARCH_SPACE_BY_KIND:
            raise InputError(f"unknown kind '{self.kind}'; choose from {', '.join(_SEARCH_SPACE_BY_KIND)}")
        components = (name if name in SIDES else "descriptors" for name in pandas.DataFrame(X).columns)
        gamma_space = {f"gamma_{component}": (1e-6, 10.0) for component in components}
        return gamma_space | _SEARCH_SPACE_BY_KIND[self.kind]

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Fit the scaler and the regressor.

        Parameters
        ----------
        X
            A table of shape (n_rows, n_columns), such as the result of `Devices.X`.
        y
            Finite labels, shape (n_rows,).

        Returns
        -------
        PairRegressor
            This instance.

        Raises
        ------
        InputError
            If a hyperparameter, label or value of `X` is invalid, or the kernel matrix is singular.
        """
        self.X_ = pandas.DataFrame(X)
        self.y_ = np.asarray(y, float)
        if self.y_.shape != (len(self.X_),) or not np.isfinite(self.y_).all():
            raise InputError(f"y must have one finite number for each of the {len(self.X_)} rows")
        for name in self.get_search_space(X):
            _check_hyperparameter(name, getattr(self, name))
        self.descriptors_ = [name for name in self.X_.columns if name not in SIDES]
        scaler = StandardScaler(with_mean=self.standardise, with_std=self.standardise)
        self.scaler_ = scaler.fit(self._get_descriptor_matrix(self.X_)) if self.descriptors_ else None
        params = self.get_params()
        self.estimator_ = _fit_precomputed_estimator(
            params, _combine_distances(params, self._compute_distances(self.X_, self.X_)), self.y_
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of donor/acceptor pairs.

        Parameters
        ----------
        X
            A table of n_rows rows that has every column of the training table.

        Returns
        -------
        numpy.ndarray
            Predictions in the unit of `y`, shape (n_rows,).

        Raises
        ------
        InputError
            If a column is missing or a value is invalid.
        """
        check_is_fitted(self)
        frame = pandas.DataFrame(X)
        if missing_columns := [name for name in self.X_.columns if name not in frame.columns]:
            raise InputError(f"X lacks the training column '{missing_columns[0]}'")
        matrix = _combine_distances(self.get_params(), self._compute_distances(frame, self.X_))
        return matrix @ self.estimator_ if self.kind == "ridge" else self.estimator_.predict(matrix)

    def make_out_of_fold_predictor(
        self, X: Any, y: np.ndarray, test_sets: Sequence[np.ndarray], stable_only: bool = False
    ) -> Callable[[Hyperparameters], np.ndarray]:
        """Build a function that predicts each test set from all other rows of `X`.

        The distances are computed once, with the scaler of the last `fit`.

        Parameters
        ----------
        X
            A table of n_rows rows that has every column of the training table.
        y
            Labels, shape (n_rows,).
        test_sets
            Disjoint arrays of row indices.
        stable_only
            Whether `ridge` with fingerprints returns only NaN if `alpha` is too small for the kernel's
            negative eigenvalues.

        Returns
        -------
        callable
            Takes a dictionary of hyperparameter overrides, and returns predictions of shape (n_rows,), with
            NaN for the rows in no test set.
        """
        frame = pandas.DataFrame(X)
        base_params = self.get_params()
        distances = self._compute_distances(frame, frame)
        test_indices = np.concatenate(test_sets)
        has_fingerprints = any(side in self.X_ for side in SIDES)
        test_set_ids = np.full(len(y), -1)
        test_set_ids[test_indices] = np.repeat(
            np.arange(len(test_sets)), [len(test_set) for test_set in test_sets]
        )

        def predict_test_sets(param_overrides: Hyperparameters) -> np.ndarray:
            params = base_params | param_overrides
            y_pred = np.full(len(y), np.nan)
            matrix = _combine_distances(params, distances)
            if self.kind == "ridge":
                if stable_only and has_fingerprints and not _is_stable(matrix, params["alpha"]):
                    return y_pred
                y_pred[test_indices] = y[test_indices] - _compute_ridge_residuals(
                    matrix, params["alpha"], y, test_sets
                )
            elif self.kind == "knn":
                # A distance of 1e300 gives the test set's rows zero weight, even with too few neighbours.
                masked_distances = np.where(
                    test_set_ids[test_indices, None] == test_set_ids, 1e300, matrix[test_indices]
                )
                y_pred[test_indices] = _fit_precomputed_estimator(params, matrix, y).predict(masked_distances)
            else:
                y_pred = predict_out_of_fold(
                    partial(_predict_svr_fold, params, matrix, y), test_sets, (len(y),)
                )
            return y_pred

        return predict_test_sets

    def _get_descriptor_matrix(self, frame: pandas.DataFrame) -> np.ndarray:
        matrix = frame[self.descriptors_].apply(pandas.to_numeric, errors="coerce").to_numpy(float)
        for row, column in np.argwhere(~np.isfinite(matrix)):
            raise InputError(
                f"the descriptor '{self.descriptors_[column]}' is not a finite number in row {row}"
            )
        return matrix

    def _compute_distances(
        self, query_rows: pandas.DataFrame, train_rows: pandas.DataFrame
    ) -> DistanceMatrices:
        distances = {
            f"gamma_{side}": _compute_tanimoto_distance(query_rows[side], train_rows[side])
            for side in SIDES
            if side in self.X_
        }
        if self.scaler_:
            scaled_descriptors = (
                self.scaler_.transform(self._get_descriptor_matrix(frame))
                for frame in (query_rows, train_rows)
            )
            distances["gamma_descriptors"] = cdist(*scaled_descriptors)
        return (
            distances if self.kind == "knn" else {name: distance**2 for name, distance in distances.items()}
        )


@lru_cache(maxsize=20_000)
def parse_on_bits(text: str) -> np.ndarray:
    """Return the indices of the set bits, from a list of them or from a SMILES (Morgan, radius 2)."""
    tokens = text.split()
    if not tokens or not tokens[0].isdecimal():
        return MoleculeFeatureBuilder(canonicalize_smiles(text)).compute_morgan_fingerprint()[0]
    if not all(token.isdecimal() and int(token) < FINGERPRINT_BIT_COUNT for token in tokens):
        raise InputError(
            f"a fingerprint must list the indices of its set bits, 0 to {FINGERPRINT_BIT_COUNT - 1}, "
            "separated by spaces"
        )
    return np.unique(np.array(tokens, int))


def build_bit_matrix(texts: Sequence[object]) -> csr_array:
    fingerprints = (parse_on_bits(str(text)) for text in texts)
    return stack_vectors("morgan", [(on_bits, np.ones(len(on_bits))) for on_bits in fingerprints])


def _check_hyperparameter(name: str, value: float) -> None:
    if name.startswith("gamma_"):
        if not 0 <= value < np.inf:
            raise InputError(f"{name} must be a finite number of at least 0, not {value}")
    elif name == "n_neighbors":
        if not 0 < value < np.inf or value % 1:
            raise InputError(f"{name} must be an integer above 0, not {value}")
    elif not 0 < value < np.inf:
        raise InputError(f"{name} must be a finite number above 0, not {value}")


def _compute_tanimoto_distance(first: Sequence[object], second: Sequence[object]) -> np.ndarray:
    """Compute one minus the Tanimoto similarity.

    Unlike `MinMaxSimilarity`, this uses double precision, which a nearly singular kernel needs.
    """
    first_bits = build_bit_matrix(first)
    second_bits = build_bit_matrix(second)
    shared_bit_counts = first_bits @ second_bits.T.toarray()
    return 1 - shared_bit_counts / (
        first_bits.sum(axis=1)[:, None] + second_bits.sum(axis=1) - shared_bit_counts
    )


def _combine_distances(params: Hyperparameters, distances: DistanceMatrices) -> np.ndarray:
    # In place, because allocating the matrices would take as long as the arithmetic.
    sign = 1 if params["kind"] == "knn" else -1
    total = reduce(operator.iadd, (sign * params[name] * distance for name, distance in distances.items()))
    return total if params["kind"] == "knn" else np.exp(total, out=total)


def _fit_precomputed_estimator(params: Hyperparameters, matrix: np.ndarray, y: np.ndarray) -> Any:
    if params["kind"] == "ridge":
        # No Cholesky factorisation: a Gaussian of Tanimoto distances need not be positive semidefinite.
        return _solve_linear_system(matrix + params["alpha"] * np.eye(len(y)), y)
    if params["kind"] == "svr":
        return SVR(kernel="precomputed", C=params["C"], epsilon=params["epsilon"]).fit(matrix, y)
    neighbor_count = min(int(params["n_neighbors"]), len(y))
    return KNeighborsRegressor(neighbor_count, weights="distance", metric="precomputed").fit(matrix, y)


def _predict_svr_fold(params: Hyperparameters, kernel: np.ndarray, y: np.ndarray, fold: Fold) -> np.ndarray:
    svr = _fit_precomputed_estimator(
        params, kernel[np.ix_(fold.train_indices, fold.train_indices)], y[fold.train_indices]
    )
    return svr.predict(kernel[np.ix_(fold.test_indices, fold.train_indices)])


def _solve_linear_system(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right_hand_side)
    except np.linalg.LinAlgError:
        raise InputError("the kernel matrix is singular; give a larger alpha") from None


def _is_stable(kernel: np.ndarray, alpha: float) -> bool:
    """Return whether `alpha` exceeds 4/3 of the magnitude of every negative eigenvalue of `kernel`.

    The fit has a pole where `alpha` cancels an eigenvalue. A search would exploit it to overfit its
    validation rows, giving erratic predictions for other rows.
    """
    try:
        np.linalg.cholesky(kernel + 0.75 * alpha * np.eye(len(kernel)))
    except np.linalg.LinAlgError:
        return False
    return True


def _compute_ridge_residuals(
    kernel: np.ndarray, alpha: float, y: np.ndarray, test_sets: Sequence[np.ndarray]
) -> np.ndarray:
    """Compute the out-of-fold residuals in closed form. Overwrites `kernel`.

    With A = (K + αI)⁻¹, holding out the rows S gives the residuals A[S,S]⁻¹ (Ay)[S].
    """
    test_indices = np.concatenate(test_sets)
    kernel[np.diag_indices(len(y))] += alpha
    inverse_columns = _solve_linear_system(kernel, np.arange(len(y))[:, None] == test_indices)
    inverse = inverse_columns[test_indices]
    coefficients = y @ inverse_columns
    residuals = coefficients / inverse.diagonal()
    start = 0
    for test_set in test_sets:
        block = slice(start, start + len(test_set))
        start += len(test_set)
        if len(test_set) > 1:
            residuals[block] = _solve_linear_system(inverse[block, block], coefficients[block])
    return residuals
