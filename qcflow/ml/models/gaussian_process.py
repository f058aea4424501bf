"""A Gaussian process with the kernel exp(−Σ weight × distance), whose weights are fitted.

The distances are one minus the min-max similarity of each fingerprint channel, and squared Euclidean
distances between descriptors, with each descriptor weighted by its importance in the boosted trees.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError, blas, cho_solve, lapack
from scipy.optimize import minimize
from scipy.sparse import csr_array

from qcflow.ml.features.molecule import CHANNEL_COUNT, CHANNEL_WIDTH
from qcflow.ml.models.serialization import serializable
from qcflow.ml.utils.similarity import MinMaxSimilarity, make_row_slices

_MAX_TUNING_ROWS = 1500
_MAX_LIKELIHOOD_EVALUATIONS = 30
_MAX_Z_SCORE = 3.0
# Relative to the kernel variance. With less noise, the float32 Cholesky factorisation can fail.
_MIN_NOISE = 0.02
_MIN_CHANNEL_WEIGHT = 0.004
_LOG_PRIOR_STD = 1.5
_NEIGHBOUR_COUNT = 10


@serializable("Points", fields={"environments": "environments", "descriptors": "descriptors"})
@dataclass(frozen=True)
class KernelInputs:
    """The environment fingerprints and standardised descriptors of a set of molecules."""

    environments: csr_array
    descriptors: np.ndarray

    def __len__(self) -> int:
        return len(self.descriptors)

    def __getitem__(self, rows: np.ndarray | slice) -> "KernelInputs":
        return KernelInputs(self.environments[rows], self.descriptors[rows])

    @cached_property
    def channels(self) -> list[csr_array]:
        return [
            self.environments[:, channel * CHANNEL_WIDTH : (channel + 1) * CHANNEL_WIDTH]
            for channel in range(CHANNEL_COUNT)
        ]

    @cached_property
    def _channel_similarities(self) -> list[MinMaxSimilarity]:
        return [MinMaxSimilarity(channel) for channel in self.channels]

    def compute_fingerprint_distance(self, query_points: "KernelInputs", channel: int) -> np.ndarray:
        similarity = self._channel_similarities[channel].compute_similarity(query_points.channels[channel])
        return np.subtract(1, similarity, out=similarity)


@serializable(
    "Process",
    fields={
        "fingerprint_weights": "fingerprint_weights",
        "descriptor_weights": "descriptor_weights",
        "labels": "labels",
        "coefficients": "coefficients",
        "mean": "mean",
    },
)
@dataclass(frozen=True)
class GaussianProcess:
    """The Gaussian process of one target. `coefficients` is zero where `labels` is NaN."""

    fingerprint_weights: np.ndarray
    descriptor_weights: np.ndarray
    labels: np.ndarray
    coefficients: np.ndarray
    mean: float

    def predict_from_kernel(self, kernel: np.ndarray) -> np.ndarray:
        is_labelled = np.isfinite(self.labels)
        prediction = self.mean + np.einsum("ij,j", kernel, self.coefficients, dtype=float)
        return np.column_stack(
            [
                prediction,
                _compute_neighbour_statistics(kernel * is_labelled, self.labels, int(is_labelled.sum())),
            ]
        )


@serializable("Processes", fields={"points": "points", "targets": "target_gps"})
@dataclass(frozen=True)
class MultiTargetGp:
    points: KernelInputs
    target_gps: list[GaussianProcess]

    @cached_property
    def _kernels(self) -> list["_WeightedDistanceKernel"]:
        return [
            _WeightedDistanceKernel(self.points, target_gp.fingerprint_weights, target_gp.descriptor_weights)
            for target_gp in self.target_gps
        ]

    def predict_targets(self, points: KernelInputs) -> np.ndarray:
        """Return shape (targets, molecules, 7): the prediction, then `_compute_neighbour_statistics`."""
        batch_outputs = [
            list(
                map(
                    GaussianProcess.predict_from_kernel,
                    self.target_gps,
                    _evaluate_kernels(self._kernels, points[batch]),
                )
            )
            for batch in make_row_slices(len(points))
        ]
        return np.concatenate(batch_outputs, axis=1)

    def estimate_variances(self, target_index: int) -> tuple[float, float]:
        """Return the kernel variance, and the noise variance as a fraction of it.

        Neither is stored. Both follow from (kernel + noise × I) × coefficients = labels − mean.
        """
        target_gp = self.target_gps[target_index]
        labelled_indices = np.flatnonzero(np.isfinite(target_gp.labels))
        centred_labels = target_gp.labels[labelled_indices] - target_gp.mean
        coefficients = target_gp.coefficients[labelled_indices].astype(float)
        first_batch = make_row_slices(len(labelled_indices))[0]
        [kernel] = _evaluate_kernels(
            [self._kernels[target_index]], self.points[labelled_indices[first_batch]]
        )
        residuals = centred_labels[first_batch] - np.einsum(
            "ij,j", kernel, target_gp.coefficients, dtype=float
        )
        noise = (
            residuals
            @ coefficients[first_batch]
            / (coefficients[first_batch] @ coefficients[first_batch] + 1e-30)
        )
        return float(centred_labels @ coefficients / len(labelled_indices)), max(float(noise), _MIN_NOISE)


def make_kernel_function(
    points: KernelInputs, fingerprint_weights: np.ndarray, descriptor_weights: np.ndarray
) -> Callable[[KernelInputs], np.ndarray]:
    """Return a function that maps query points to the kernel matrix of shape (queries, `points`)."""
    kernel = _WeightedDistanceKernel(points, fingerprint_weights, descriptor_weights)
    return lambda query_points: next(_evaluate_kernels([kernel], query_points))


class _WeightedDistanceKernel:
    def __init__(
        self, points: KernelInputs, fingerprint_weights: np.ndarray, descriptor_weights: np.ndarray
    ) -> None:
        self.points = points
        self.fingerprint_weights = fingerprint_weights.astype(np.float32)
        self._descriptor_indices = np.flatnonzero(descriptor_weights)
        self._descriptor_scales = np.sqrt(descriptor_weights[self._descriptor_indices]).astype(np.float32)
        self._scaled_descriptors = self._scale_descriptors(points)

    def compute_descriptor_distance(self, query_points: KernelInputs) -> np.ndarray:
        scaled_queries = self._scale_descriptors(query_points)
        distance = scaled_queries @ self._scaled_descriptors.T
        distance *= -2
        distance += np.einsum("ij,ij->i", scaled_queries, scaled_queries)[:, None]
        distance += np.einsum("ij,ij->i", self._scaled_descriptors, self._scaled_descriptors)
        return distance

    def _scale_descriptors(self, points: KernelInputs) -> np.ndarray:
        return (
            np.clip(points.descriptors[:, self._descriptor_indices], -_MAX_Z_SCORE, _MAX_Z_SCORE)
            * self._descriptor_scales
        )


def _evaluate_kernels(
    kernels: list[_WeightedDistanceKernel], query_points: KernelInputs
) -> Iterator[np.ndarray]:
    """Evaluate each kernel between `query_points` and the training points, which all `kernels` share."""
    exponents = [kernel.compute_descriptor_distance(query_points) for kernel in kernels]
    for channel in np.flatnonzero(np.any([kernel.fingerprint_weights for kernel in kernels], axis=0)):
        distance = kernels[0].points.compute_fingerprint_distance(query_points, int(channel))
        for kernel, exponent in zip(kernels, exponents, strict=True):
            blas.saxpy(distance.ravel(), exponent.ravel(), a=kernel.fingerprint_weights[channel])
    return (np.exp(np.negative(exponent, out=exponent), out=exponent) for exponent in exponents)


def _compute_neighbour_statistics(kernel: np.ndarray, labels: np.ndarray, labelled_count: int) -> np.ndarray:
    """Compute six statistics of each row's nearest neighbours.

    The columns are the nearest label, the median of the nearest three, the median of all neighbours, their
    mean minus that median, their standard deviation, and the largest kernel value.
    """
    neighbour_count = min(_NEIGHBOUR_COUNT, labelled_count)
    neighbour_indices = np.argpartition(kernel, -neighbour_count, axis=1)[:, -neighbour_count:]
    similarities = np.take_along_axis(kernel, neighbour_indices, axis=1)
    neighbour_labels = labels[
        np.take_along_axis(neighbour_indices, np.argsort(-similarities, axis=1), axis=1)
    ]
    median = np.median(neighbour_labels, axis=1)
    estimates = [neighbour_labels[:, 0], np.median(neighbour_labels[:, :3], axis=1), median]
    return np.column_stack(
        [
            *estimates,
            neighbour_labels.mean(axis=1) - median,
            neighbour_labels.std(axis=1),
            similarities.max(axis=1),
        ]
    )


def fit_gaussian_process(
    points: KernelInputs, y: np.ndarray, relevances: np.ndarray, seed: int
) -> tuple[GaussianProcess, np.ndarray]:
    """Fit one target, and return the process and its leave-one-out outputs for the labelled rows.

    `y` is NaN for a missing label. Each row of `relevances` weights the descriptors of one distance. The
    outputs have the columns of `MultiTargetGp.predict_targets`.
    """
    labelled_indices = np.flatnonzero(np.isfinite(y))
    tuning_indices = np.random.default_rng(seed).permutation(labelled_indices)[:_MAX_TUNING_ROWS]
    weights, noise = _optimize_kernel_parameters(points[tuning_indices], y[tuning_indices], relevances)
    fingerprint_weights = weights[:CHANNEL_COUNT]
    descriptor_weights = weights[CHANNEL_COUNT:] @ relevances

    labelled_points = points[labelled_indices]
    labels = y[labelled_indices]
    label_count = len(labelled_indices)
    kernel = _WeightedDistanceKernel(labelled_points, fingerprint_weights, descriptor_weights)
    matrix = np.empty((label_count, label_count), np.float32)
    neighbour_statistics = []
    for batch in make_row_slices(label_count):
        [kernel_rows] = _evaluate_kernels([kernel], labelled_points[batch])
        matrix[batch] = kernel_rows
        np.fill_diagonal(kernel_rows[:, batch], -1)
        neighbour_statistics.append(_compute_neighbour_statistics(kernel_rows, labels, label_count - 1))
    matrix.flat[:: label_count + 1] += noise

    # The factorisation and the inversion run in place, so only one n × n matrix is allocated.
    cholesky_factor, lapack_info = lapack.spotrf(matrix.T, lower=True, overwrite_a=True)
    if lapack_info:
        raise LinAlgError("the kernel matrix is not positive definite")
    solution = cho_solve(
        (cholesky_factor, True), (labels - labels.mean()).astype(np.float32), check_finite=False
    )
    inverse_factor, _ = lapack.strtri(cholesky_factor, lower=True, overwrite_c=True)
    loo_predictions = labels - solution / np.einsum("ij,ij->j", inverse_factor, inverse_factor)

    coefficients = np.zeros(len(y), np.float32)
    coefficients[labelled_indices] = solution
    target_gp = GaussianProcess(
        fingerprint_weights, descriptor_weights, y, coefficients, float(labels.mean())
    )
    return target_gp, np.column_stack([loo_predictions, np.vstack(neighbour_statistics)])


def _optimize_kernel_parameters(
    points: KernelInputs, y: np.ndarray, relevances: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the distance weights and noise that maximise the marginal likelihood under a weak prior."""
    distances = np.array(
        [points.compute_fingerprint_distance(points, channel).ravel() for channel in range(CHANNEL_COUNT)]
        + [
            _WeightedDistanceKernel(points, np.zeros(0), row).compute_descriptor_distance(points).ravel()
            for row in relevances
        ]
    )
    label_count = len(y)
    z = ((y - y.mean()) / (y.std() or 1)).astype(np.float32)
    prior_mean = np.log([0.06] * CHANNEL_COUNT + [0.15] * len(relevances) + [0.1])

    def compute_negative_log_posterior(log_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = np.exp(log_parameters).astype(np.float32)
        kernel = np.exp(-(parameters[:-1] @ distances)).reshape(label_count, label_count)
        cholesky_factor, _ = lapack.spotrf(
            kernel + parameters[-1] * np.eye(label_count, dtype=np.float32), lower=True
        )
        inverse, _ = lapack.spotri(cholesky_factor, lower=True)
        inverse += np.tril(inverse, -1).T
        solution = inverse @ z
        # The optimal kernel variance has a closed form, and is profiled out.
        variance = z @ solution / label_count + 1e-9
        kernel_gradient = (inverse - np.outer(solution, solution / variance)) / 2
        gradient = (
            np.append(-(distances @ (kernel_gradient * kernel).ravel()), kernel_gradient.trace()) * parameters
        )
        prior_z_scores = (log_parameters - prior_mean) / _LOG_PRIOR_STD
        loss = (
            label_count / 2 * np.log(variance)
            + np.log(cholesky_factor.diagonal()).sum()
            + prior_z_scores @ prior_z_scores / 2
        )
        return float(loss), gradient + prior_z_scores / _LOG_PRIOR_STD

    bounds = [(-7.0, 2.0)] * len(distances) + [(np.log(_MIN_NOISE), 5.0)]
    options = {"maxfun": _MAX_LIKELIHOOD_EVALUATIONS, "ftol": 1e-4}
    optimal_parameters = np.exp(
        minimize(
            compute_negative_log_posterior,
            prior_mean,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        ).x
    )
    weights = optimal_parameters[:-1]
    weights[:CHANNEL_COUNT] *= weights[:CHANNEL_COUNT] > _MIN_CHANNEL_WEIGHT
    return weights, float(optimal_parameters[-1])
