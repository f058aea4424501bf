"""The Gaussian-process posterior covariance over candidate molecules.

The covariance does not depend on the label values, so a molecule counts as observed as soon as it is
selected. This keeps a batch diverse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.sparse import csr_array, vstack

from qcflow.ml.features.table import FeatureTable
from qcflow.ml.models.ensemble import TargetTransform, TreeGpEnsemble
from qcflow.ml.models.gaussian_process import KernelInputs, make_kernel_function
from qcflow.ml.utils.similarity import make_row_slices

# The cost is cubic in the number of observed points. Above this limit, those nearest the candidates are used.
MAX_OBSERVED_POINTS = 3000
# Without a fitted kernel, the kernel is exp(−weight × Tanimoto distance of the Morgan fingerprints).
_TANIMOTO_WEIGHT = 2.0
_TANIMOTO_NOISE = 0.2
_MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class GpPrior:
    """One target's prior: after `target_transform`, labels have covariance `variance` × (K + `noise` I)."""

    build_kernel_inputs: Callable[[FeatureTable], KernelInputs]
    observed_points: KernelInputs
    fingerprint_weights: np.ndarray
    descriptor_weights: np.ndarray
    variance: float
    noise: float
    target_transform: TargetTransform

    @classmethod
    def from_ensemble(cls, ensemble: TreeGpEnsemble, target_index: int) -> "GpPrior":
        """Build the prior from the default model's fitted Gaussian process."""

        def build_kernel_inputs(features: FeatureTable) -> KernelInputs:
            descriptors = ensemble.scaler.transform(features)[:, ensemble.kernel_columns]
            return KernelInputs(features.blocks["environments"], descriptors)

        target_gp = ensemble.gp.target_gps[target_index]
        observed_points = ensemble.gp.points[np.flatnonzero(np.isfinite(target_gp.labels))]
        variance, noise = ensemble.gp.estimate_variances(target_index)
        weights = target_gp.fingerprint_weights, target_gp.descriptor_weights
        return cls(
            build_kernel_inputs,
            observed_points,
            *weights,
            variance,
            noise,
            ensemble.target_transforms[target_index],
        )

    @classmethod
    def from_fingerprints(cls, observed_morgan: csr_array, label_std: float = 1.0) -> "GpPrior":
        """Build a Tanimoto prior for any other model, or none. `label_std` is in the target's units."""

        def to_kernel_inputs(morgan: csr_array) -> KernelInputs:
            return KernelInputs(morgan, np.empty((morgan.shape[0], 0), np.float32))

        return cls(
            build_kernel_inputs=lambda features: to_kernel_inputs(features.blocks["morgan"]),
            observed_points=to_kernel_inputs(observed_morgan),
            fingerprint_weights=np.array([_TANIMOTO_WEIGHT]),
            descriptor_weights=np.empty(0),
            variance=1.0,
            noise=_TANIMOTO_NOISE,
            target_transform=TargetTransform(0.0, 0.0, label_std),
        )

    def make_kernel_function(self, points: KernelInputs) -> Callable[[KernelInputs], np.ndarray]:
        return make_kernel_function(points, self.fingerprint_weights, self.descriptor_weights)


class GpPosterior:
    """The covariance among `candidates` in units of `prior.variance`, for up to `selection_count` updates.

    `pending_features` are of molecules whose labels are still being computed. They count as observed.
    """

    def __init__(
        self,
        prior: GpPrior,
        pending_features: Sequence[FeatureTable],
        candidates: FeatureTable,
        selection_count: int,
    ) -> None:
        self.prior = prior
        self._points = prior.build_kernel_inputs(candidates)
        self._kernel = prior.make_kernel_function(self._points)
        observed_points = self._select_nearest(
            _concatenate_points([prior.observed_points, *map(prior.build_kernel_inputs, pending_features)])
        )
        # The covariance is kernel − factorsᵀ factors, with one row of factors for each observed point.
        self._factors = np.empty((len(observed_points) + selection_count, len(candidates)), np.float32)
        self._observed_count = len(observed_points)
        if len(observed_points):
            observed_kernel = prior.make_kernel_function(observed_points)(observed_points)
            observed_kernel.flat[:: len(observed_points) + 1] += prior.noise
            cholesky_factor = cholesky(observed_kernel, lower=True, check_finite=False)
            self._factors[: len(observed_points)] = solve_triangular(
                cholesky_factor, self._kernel(observed_points), lower=True, check_finite=False
            )
        observed_factors = self._factors[: self._observed_count]
        self.variance = np.maximum(
            1 - np.einsum("ij,ij->j", observed_factors, observed_factors), _MIN_VARIANCE
        )

    def compute_covariance(self, rows: slice) -> np.ndarray:
        """Compute the covariance between the candidates in `rows` and all candidates."""
        observed_factors = self._factors[: self._observed_count]
        return self._kernel(self._points[rows]) - observed_factors[:, rows].T @ observed_factors

    def add_observation(self, candidate_index: int) -> np.ndarray:
        """Condition on one candidate, and return f such that the covariance decreases by f fᵀ."""
        factor = (
            self.compute_covariance(slice(candidate_index, candidate_index + 1))[0]
            / (self.variance[candidate_index] + self.prior.noise) ** 0.5
        )
        self._factors[self._observed_count] = factor
        self._observed_count += 1
        self.variance = np.maximum(self.variance - factor**2, _MIN_VARIANCE)
        return factor

    def _select_nearest(self, observed_points: KernelInputs) -> KernelInputs:
        if len(observed_points) <= MAX_OBSERVED_POINTS:
            return observed_points
        max_similarities = np.concatenate(
            [
                self._kernel(observed_points[batch]).max(axis=1)
                for batch in make_row_slices(len(observed_points))
            ]
        )
        return observed_points[np.argsort(-max_similarities, kind="stable")[:MAX_OBSERVED_POINTS]]


def _concatenate_points(point_sets: Sequence[KernelInputs]) -> KernelInputs:
    environments = vstack([points.environments for points in point_sets], format="csr")
    return KernelInputs(environments, np.vstack([points.descriptors for points in point_sets]))
